// Opt-in: waits for a Work with any Asio completion token. Needs standalone Asio 1.22 or newer.
#pragma once

// Asio 1.22 uses std::exchange without including its header.
#include <utility>

#include <asio/associated_cancellation_slot.hpp>
#include <asio/associated_executor.hpp>
#include <asio/async_result.hpp>
#include <asio/cancellation_type.hpp>
#include <asio/execution.hpp>
#include <asio/execution_context.hpp>
#include <asio/executor_work_guard.hpp>
#include <asio/post.hpp>
#include <asio/query.hpp>
#include <asio/system_executor.hpp>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <type_traits>

#include "manyworld/detail/wake_up.hpp"
#include "manyworld/work.hpp"

namespace manyworld {

namespace detail {

/// A Work and the handler that waits for it. Destroying one drops both.
class AsioWait {
 public:
  virtual ~AsioWait() = default;
  /// Takes the result, destroys `self`, which is this object, and calls the handler.
  virtual void complete(std::unique_ptr<AsioWait> self) = 0;
};

/// Owns the waits of one execution context. The library's threads hold only this table and an id,
/// so that they never keep a handler alive and never touch a context that has shut down.
class AsioWaits {
 public:
  using Id = std::uint64_t;

  /// After `shut_down` this drops `wait`, and the id stands for nothing.
  Id add(std::unique_ptr<AsioWait> wait) {
    const std::lock_guard lock(mutex_);
    if (!shut_down_) waits_.emplace(next_id_, std::move(wait));
    return next_id_++;
  }

  /// Runs `function(wait)` if the wait is still there, and holds off `shut_down` meanwhile.
  template <class F>
  void visit(Id id, F&& function) {
    const std::lock_guard lock(mutex_);
    if (const auto found = waits_.find(id); found != waits_.end()) function(*found->second);
  }

  std::unique_ptr<AsioWait> remove(Id id) {
    const std::lock_guard lock(mutex_);
    auto node = waits_.extract(id);
    return node ? std::move(node.mapped()) : nullptr;
  }

  void shut_down() {
    std::unique_lock lock(mutex_);
    shut_down_ = true;
    auto dropped = std::exchange(waits_, {});
    lock.unlock();
    // Newest first, since each untaken message goes back to the head of its queue.
    while (!dropped.empty()) dropped.erase(std::prev(dropped.end()));
  }

 private:
  std::mutex mutex_;
  std::map<Id, std::unique_ptr<AsioWait>> waits_;
  Id next_id_ = 0;
  bool shut_down_ = false;
};

/// Ties the waits to their context's life, as Asio does for a socket's pending operations.
class AsioService final : public asio::execution_context::service {
 public:
  using key_type = AsioService;
  static inline asio::execution_context::id id;

  explicit AsioService(asio::execution_context& owner) : service(owner) {}
  [[nodiscard]] const std::shared_ptr<AsioWaits>& waits() const noexcept { return waits_; }

 private:
  void shutdown() override { waits_->shut_down(); }

  std::shared_ptr<AsioWaits> waits_ = std::make_shared<AsioWaits>();
};

/// An executor that has no context, such as the one of `use_future`, gets a table of its own.
template <class Executor>
std::shared_ptr<AsioWaits> waits_of(const Executor& executor) {
  const auto waits_in = [](asio::execution_context& context) {
    return asio::use_service<AsioService>(context).waits();
  };
  if constexpr (requires { waits_in(asio::query(executor, asio::execution::context)); }) {
    return waits_in(asio::query(executor, asio::execution::context));
  } else if constexpr (requires { waits_in(executor.context()); }) {
    return waits_in(executor.context());
  } else {
    return std::make_shared<AsioWaits>();
  }
}

template <class T, class Handler>
class AsioWaitFor final : public AsioWait {
 public:
  using Executor = asio::associated_executor_t<Handler, asio::system_executor>;

  AsioWaitFor(std::shared_ptr<Work<T>> work, Handler handler, const Executor& executor)
      : guard_(executor), handler_(std::move(handler)), work_(std::move(work)) {}

  static void start(Work<T> pending, Handler handler) {
    const Executor executor = asio::get_associated_executor(handler, asio::system_executor());
    const auto work = std::make_shared<Work<T>>(std::move(pending));
    // A cancel leaves no trace or changes nothing, which satisfies every type of cancellation.
    if (auto slot = asio::get_associated_cancellation_slot(handler); slot.is_connected()) {
      slot.assign([weak = std::weak_ptr(work)](asio::cancellation_type type) {
        const auto target = weak.lock();
        if (target && type != asio::cancellation_type::none) target->cancel();
      });
    }

    const auto waits = waits_of(executor);
    const auto id = waits->add(std::make_unique<AsioWaitFor>(work, std::move(handler), executor));
    if (work->done()) {
      schedule(waits, id);
      return;
    }
    try {
      wake_on_ready(*work, [waits, id] { schedule(waits, id); });
    } catch (...) {
      waits->remove(id);
      throw;
    }
  }

  void complete(std::unique_ptr<AsioWait> self) override {
    const auto guard = std::move(guard_);
    Handler handler = std::move(handler_);
    Result<T> result = work_->wait();
    self.reset();
    std::move(handler)(std::move(result));
  }

 private:
  // The result stays in the Work until the executor runs this, in case it never does.
  static void schedule(const std::shared_ptr<AsioWaits>& waits, AsioWaits::Id id) {
    waits->visit(id, [&](AsioWait& wait) {
      asio::post(static_cast<AsioWaitFor&>(wait).guard_.get_executor(), [waits, id] {
        std::unique_ptr<AsioWait> ready = waits->remove(id);
        if (AsioWait* target = ready.get()) target->complete(std::move(ready));
      });
    });
  }

  asio::executor_work_guard<Executor> guard_;
  Handler handler_;
  std::shared_ptr<Work<T>> work_;
};

}  // namespace detail

/// Completes with `Result<T>` on the handler's associated executor, never inside this call, and
/// counts as that executor's work until then. A plain callback, which has no executor, runs on
/// Asio's system threads; give it one with `asio::bind_executor`.
///
///     Result<Message> message = co_await async_wait(world.recv(0), asio::use_awaitable);
///
/// Inside a `co_await` expression, GCC 12.2 destroys the members of a braced temporary twice. That
/// corrupts the heap for a SendOptions, and for a RecvOptions with an allocator. Give such options
/// a name first, or start the operation in a statement of its own:
///
///     Work<void> sent = world.send(tensor, 0, {.tag = 1});
///     Result<void> result = co_await async_wait(std::move(sent), asio::use_awaitable);
///
/// Any cancellation through the handler's slot acts as `Work::cancel`, so the handler gets either
/// `cancelled` or the real result. The result is taken only when the handler is about to run: if
/// the execution context is destroyed first, the Work is dropped, and a message from `recv` or
/// `recv_any` is back in its queue.
///
/// For a deadline, prefer the operation's own timeout to a race with a timer. Asio's `||` discards
/// the loser's result, even if that is a message.
template <class T, class Token>
auto async_wait(Work<T> work, Token&& token) {
  return asio::async_initiate<Token, void(Result<T>)>(
      []<class Handler>(Handler&& handler, Work<T> pending) {
        detail::AsioWaitFor<T, std::decay_t<Handler>>::start(std::move(pending),
                                                             std::forward<Handler>(handler));
      },
      token, std::move(work));
}

}  // namespace manyworld
