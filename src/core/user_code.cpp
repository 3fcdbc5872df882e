// Keeps the program's destructors off the control thread and out of the library's locks.
#include "core/user_code.hpp"

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

struct LibraryDeleters {
  std::shared_ptr<SerialQueue> jobs = std::make_shared<SerialQueue>();
};

}  // namespace

void DeleterQueue::claim(TensorBody& body) {
  require_room();
  if (body.needs_deleter_queue.exchange(false, std::memory_order_relaxed)) {
    body.deleter_queue = shared_from_this();
  }
}

void DeleterQueue::require_room() {
  if (waiting_.load(std::memory_order_relaxed) == 0) return;
  const std::lock_guard lock(mutex_);
  const std::size_t waiting = waiting_;
  if (waiting < max_deleters_if_blocked && waiting_bytes_ < max_bytes_if_blocked) return;
  const TimePoint now = Clock::now();
  // Other worlds' callbacks may hold all the threads. That is no reason to refuse this world's
  // work.
  if (oldest_ == Oldest::in_line && now - progressed_at_ >= blocked_after) {
    oldest_ = Oldest::hurried;
    progressed_at_ = now;
    jobs_->hurry();
  }
  const Duration stuck = now - progressed_at_;
  if (stuck < blocked_after && waiting < max_deleters) return;
  const bool running = oldest_ == Oldest::running;
  throw_error(Errc::resource_exhausted, waiting, " tensors of this world, with ", waiting_bytes_,
              " bytes, wait for their deleters, and the first has been ",
              running ? "running" : "waiting for a thread", " for ", stuck,
              running ? "; let it return" : "; let other callbacks and deleters return");
}

void DeleterQueue::dispose(std::shared_ptr<const void> owner, std::size_t bytes) noexcept {
  if (!owner || !NoUserCode::active()) return;
  // A forked child can use a tensor of its parent's, but not the parent's locks.
  if (origin_.inherited()) return detail::dispose(std::move(owner));
  {
    const std::lock_guard lock(mutex_);
    if (waiting_++ == 0) progressed_at_ = Clock::now();
    waiting_bytes_ += bytes;
  }
  jobs_->post([self = shared_from_this(), owner = std::move(owner), bytes]() mutable {
    self->note_started();
    owner.reset();
    self->count_finished(bytes);
  });
}

void DeleterQueue::note_started() {
  const std::lock_guard lock(mutex_);
  oldest_ = Oldest::running;
  progressed_at_ = Clock::now();
}

void DeleterQueue::count_finished(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  --waiting_;
  waiting_bytes_ -= bytes;
  oldest_ = Oldest::in_line;
  progressed_at_ = Clock::now();
}

void dispose(std::shared_ptr<const void> owner) noexcept {
  if (owner && NoUserCode::active()) {
    per_process<LibraryDeleters>().jobs->post([owner = std::move(owner)] {});
  }
}

}  // namespace manyworld::detail
