// ThreadQuota: lets many serial queues take turns on a limited number of workers.
#include "core/thread_quota.hpp"

#include <algorithm>
#include <utility>

#include "core/workers.hpp"

namespace manyworld::detail {
namespace {

thread_local ThreadQuota* this_threads_quota = nullptr;

}  // namespace

void ThreadQuota::serve(std::shared_ptr<SerialQueue> queue) {
  std::unique_lock lock(mutex_);
  line_.push_back(std::move(queue));
  add_thread(lock);
}

void ThreadQuota::hurry(const SerialQueue& queue) {
  std::unique_lock lock(mutex_);
  const auto found =
      std::ranges::find_if(line_, [&](const auto& each) { return each.get() == &queue; });
  if (found == line_.end()) return;
  if (!beyond_limit_) beyond_limit_ = std::make_shared<ThreadQuota>(1);
  std::shared_ptr<SerialQueue> moved = std::move(*found);
  line_.erase(found);
  lock.unlock();
  beyond_limit_->serve(std::move(moved));
}

bool ThreadQuota::has_just_jammed(TimePoint now) {
  const std::lock_guard lock(mutex_);
  if (line_.empty()) jam_reported_ = false;
  if (line_.empty() || threads_ < max_threads_) return false;
  waiting_since_ = std::min(waiting_since_, now);
  return now - waiting_since_ >= std::chrono::seconds(1) && !std::exchange(jam_reported_, true);
}

void ThreadQuota::add_thread(std::unique_lock<std::mutex>& lock) {
  if (threads_ >= max_threads_ || line_.empty()) return;
  ++threads_;
  lock.unlock();
  run_on_worker([self = shared_from_this()] { self->work(); });
}

void ThreadQuota::work() {
  this_threads_quota = this;
  std::unique_lock lock(mutex_);
  // There is a thread too many when a pass has come back.
  while (!line_.empty() && threads_ <= max_threads_) {
    std::shared_ptr<SerialQueue> queue = std::move(line_.front());
    line_.pop_front();
    waiting_since_ = never;
    lock.unlock();
    if (!queue->run_next()) queue.reset();
    lock.lock();
    if (queue) line_.push_back(std::move(queue));
  }
  --threads_;
  this_threads_quota = nullptr;
}

ThreadQuota::Pass::Pass() : quota_(this_threads_quota) {
  if (quota_ == nullptr) return;
  std::unique_lock lock(quota_->mutex_);
  granted_ = !std::exchange(quota_->pass_is_out_, true);
  if (!granted_) return;
  --quota_->threads_;
  quota_->add_thread(lock);
}

ThreadQuota::Pass::~Pass() {
  if (!granted_) return;
  const std::lock_guard lock(quota_->mutex_);
  ++quota_->threads_;
  quota_->pass_is_out_ = false;
}

bool ThreadQuota::Pass::in_the_way() const {
  if (quota_ == nullptr || granted_) return false;
  const std::lock_guard lock(quota_->mutex_);
  return quota_->threads_ >= quota_->max_threads_ && !quota_->line_.empty();
}

}  // namespace manyworld::detail
