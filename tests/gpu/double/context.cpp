// Implements contexts and streams.
#include "context.hpp"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

namespace gpu_double {
namespace {

/// A stream's thread ends when idle, so that tests which count threads see none of the double's.
constexpr std::chrono::milliseconds linger{10};

}  // namespace

bool StreamPoint::reached() const { return !stream || stream->finished() >= position; }

void wait_for(Lock& lock, const StreamPoints& points) {
  for (const StreamPoint& point : points) {
    if (!point.reached()) point.stream->notify_at(point.position);
  }
  wait(lock, [points] { return std::ranges::all_of(points, &StreamPoint::reached); });
}

std::shared_ptr<Stream> Context::make_stream(bool blocking) {
  std::erase_if(streams, [](const auto& stream) { return stream.expired(); });
  auto stream = std::make_shared<Stream>(*this, blocking);
  streams.push_back(stream);
  return stream;
}

StreamPoints Context::all_work() const {
  StreamPoints points;
  for (const auto& weak : streams) {
    if (const auto stream = weak.lock()) points.push_back(stream->tail());
  }
  return points;
}

std::size_t Context::free_bytes() const {
  const auto total = static_cast<std::size_t>(setting(Setting::memory_mib)) << 20U;
  return total - std::min(total, used_bytes);
}

void Context::free_synchronously(Lock& lock) {
  count(Gauge::synchronizing_frees, 1);
  count(Gauge::pending_frees, 1);
  ++pending_frees;
  wait_for(lock, all_work());
  --pending_frees;
  count(Gauge::pending_frees, -1);
  notify();
}

void Context::wait_for_frees(Lock& lock) const {
  wait(lock, [this] { return pending_frees == 0; });
}

StreamPoints Stream::implicit_order() const {
  if (!blocking_) return {};
  const bool legacy = this == context_.legacy_stream.get();
  StreamPoints points = legacy ? context_.all_work() : StreamPoints{context_.legacy_stream->tail()};
  std::erase_if(points, [&](const StreamPoint& point) {
    return point.reached() || point.stream.get() == this || !point.stream->blocking_;
  });
  return points;
}

StreamPoint Stream::enqueue(std::function<void()> work, StreamPoints after) {
  if (capture) return tail();
  for (StreamPoint& point : implicit_order()) after.push_back(std::move(point));
  items_.push_back({std::move(work), std::move(after)});
  ++queued_;
  if (!std::exchange(has_thread_, true)) {
    std::thread([self = shared_from_this()] { self->run(); }).detach();
  }
  has_items_.notify_one();
  return tail();
}

StreamPoint Stream::record() { return implicit_order().empty() ? tail() : enqueue({}); }

void Stream::require_no_nccl_call(const char* call) const {
  if (nccl_calls_in_progress > 0) {
    violation(std::string(call) + " on a stream whose NCCL call was not polled to ncclSuccess");
  }
}

void Stream::run() {
  Lock lock = lock_driver();
  while (has_items_.wait_for(lock, linger, [this] { return !items_.empty(); })) {
    lock.unlock();
    delay(Setting::latency_us);
    lock.lock();
    while (!items_.empty()) {
      Item item = std::move(items_.front());
      items_.pop_front();
      wait_for(lock, item.after);
      lock.unlock();
      if (item.work) item.work();
      item.work = nullptr;
      lock.lock();
      if (notify_positions_.erase(++finished_) > 0) notify();
    }
  }
  has_thread_ = false;
}

}  // namespace gpu_double
