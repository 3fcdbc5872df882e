// The control thread: readiness and timers from Asio, which no other file includes.
#include "core/control_loop.hpp"

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>

#include <array>
#include <atomic>
#include <optional>

#include "core/text.hpp"
#include "core/user_code.hpp"

namespace manyworld::detail {

struct ControlLoop::Reactor {
  asio::io_context io{1};
  asio::executor_work_guard<asio::io_context::executor_type> work{io.get_executor()};
};

/// The control thread is the one thread that is sure to exist, so it restarts the workers.
struct ControlLoop::WorkerRetries {
  explicit WorkerRetries(ControlLoop& loop)
      : timer(loop,
              [this] {
                if (!retry_starting_workers()) retry_soon();
              }),
        alarm([this] { retry_soon(); }) {}

  void retry_soon() { timer.arm(Clock::now() + thread_retry_interval); }

  Timer timer;
  ThreadShortageAlarm alarm;
};

ControlLoop::ControlLoop(SerialQueue::OnException on_exception) {
  try {
    reactor_ = std::make_shared<Reactor>();
    // Asio opens its descriptors for this first timer. They fail here, where it can be reported.
    worker_retries_ = std::make_unique<WorkerRetries>(*this);
    thread_ = start_thread("mw-control", [reactor = reactor_, report = std::move(on_exception)] {
      const NoUserCode guard;
      while (!reactor->io.stopped()) {
        try {
          reactor->io.run();
        } catch (const std::exception& error) {
          report(error.what());
        }
      }
    });
  } catch (const std::system_error& error) {
    throw_error(Errc::resource_exhausted, "cannot start the control thread: ", error.what());
  }
}

ControlLoop::~ControlLoop() { stop(); }

void ControlLoop::post(Job job) {
  const std::lock_guard lock(mutex_);
  if (reactor_) asio::post(reactor_->io, std::move(job));
}

void ControlLoop::stop() {
  std::shared_ptr<Reactor> reactor;
  {
    const std::lock_guard lock(mutex_);
    reactor = std::move(reactor_);
  }
  if (!reactor) return;
  asio::post(reactor->io, [&io = reactor->io] { io.stop(); });
  thread_.join();
  worker_retries_.reset();
}

std::shared_ptr<ControlLoop::Reactor> ControlLoop::reactor() {
  const std::lock_guard lock(mutex_);
  if (!reactor_) throw_error(Errc::closed, "the manager is closed");
  return reactor_;
}

struct Timer::State {
  State(std::shared_ptr<ControlLoop::Reactor> on, Job job)
      : reactor(std::move(on)), on_fire(std::move(job)), timer(reactor->io) {}

  std::shared_ptr<ControlLoop::Reactor> reactor;
  Job on_fire;
  std::mutex mutex;
  asio::steady_timer timer;
  TimePoint due = never;
};

Timer::Timer(ControlLoop& loop, Job on_fire)
    : state_(std::make_shared<State>(loop.reactor(), std::move(on_fire))) {}

Timer::~Timer() {
  const std::lock_guard lock(state_->mutex);
  state_->due = never;
}

void Timer::arm(TimePoint due) {
  const std::lock_guard lock(state_->mutex);
  if (due >= state_->due) return;
  state_->due = due;
  state_->timer.expires_at(due);
  state_->timer.async_wait([weak = std::weak_ptr(state_), due](asio::error_code error) {
    const auto state = weak.lock();
    if (!state || error) return;
    {
      const std::lock_guard fire_lock(state->mutex);
      if (state->due != due) return;
      state->due = never;
    }
    state->on_fire();
  });
}

struct FdWatch::State : std::enable_shared_from_this<State> {
  State(std::shared_ptr<ControlLoop::Reactor> on, int descriptor, Job job)
      : reactor(std::move(on)), fd(descriptor), on_ready(std::move(job)), stream(reactor->io) {}

  void wait(std::size_t direction) {
    if (waiting[direction].exchange(true)) return;
    using Stream = asio::posix::stream_descriptor;
    stream.async_wait(direction == 0 ? Stream::wait_read : Stream::wait_write,
                      [weak = weak_from_this(), direction, then = parks](asio::error_code) {
                        const auto state = weak.lock();
                        if (state && state->fired(direction, then)) state->on_ready();
                      });
  }

  bool fired(std::size_t direction, std::uint64_t then) {
    const std::lock_guard lock(mutex);
    if (then != parks) return false;
    waiting[direction] = false;
    return true;
  }

  std::shared_ptr<ControlLoop::Reactor> reactor;
  int fd;
  Job on_ready;
  std::mutex mutex;
  asio::posix::stream_descriptor stream;
  std::array<std::atomic<bool>, 2> waiting{};
  std::uint64_t parks = 0;
};

FdWatch::FdWatch(ControlLoop& loop, int fd, Job on_ready)
    : state_(std::make_shared<State>(loop.reactor(), fd, std::move(on_ready))) {}

FdWatch::~FdWatch() { park(); }

void FdWatch::arm(bool readable, bool writable) {
  State& state = *state_;
  if ((!readable || state.waiting[0]) && (!writable || state.waiting[1])) return;
  const std::lock_guard lock(state.mutex);
  if (!state.stream.is_open()) {
    // If the kernel is out of watches, the owner's own deadline or watchdog takes over.
    asio::error_code error;
    state.stream.assign(state.fd, error);
    if (error) return;
  }
  if (readable) state.wait(0);
  if (writable) state.wait(1);
}

void FdWatch::park() {
  State& state = *state_;
  const std::lock_guard lock(state.mutex);
  if (!state.stream.is_open()) return;
  // Asio keeps a descriptor in its epoll set even with no wait pending, so take it out.
  state.stream.release();
  ++state.parks;
  state.waiting[0] = false;
  state.waiting[1] = false;
}

}  // namespace manyworld::detail
