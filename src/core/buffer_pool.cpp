// Keeps large receive buffers for reuse, since touching fresh pages costs more than the copy.
#include "core/buffer_pool.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cerrno>

#include "core/text.hpp"
#include "core/user_code.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t min_bytes = 512;
constexpr std::size_t max_spares = 256;

/// Eight sizes per power of two, so that messages of similar size share buffers.
std::size_t size_class(std::size_t bytes) {
  const std::size_t step = std::bit_floor(bytes) / 8;
  return (bytes + step - 1) / step * step;
}

}  // namespace

std::shared_ptr<void> BufferPool::map(std::size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    throw_error(Errc::resource_exhausted, "cannot allocate ", bytes, " bytes: ", errno_text(errno));
  }
  madvise(memory, bytes, MADV_HUGEPAGE);
  return {memory, [bytes](void* start) { munmap(start, bytes); }};
}

std::shared_ptr<void> BufferPool::take(std::size_t bytes, const Source& source) {
  bytes = size_class(std::max(bytes, min_bytes));
  std::shared_ptr<void> memory;
  {
    const std::lock_guard lock(mutex_);
    const auto newest = std::find_if(spares_.rbegin(), spares_.rend(), [&](const Spare& spare) {
      return spare.bytes == bytes && spare.fences_needed <= fences_ended_;
    });
    if (newest != spares_.rend()) {
      memory = std::move(newest->memory);
      spares_.erase(std::next(newest).base());
      held_bytes_ -= bytes;
    }
  }
  try {
    if (!memory) memory = source(bytes);
  } catch (const Exception& error) {
    if (error.code() != Errc::resource_exhausted || take_spares().empty()) throw;
    memory = source(bytes);
  }
  void* start = memory.get();
  return {start, [pool = weak_from_this(), memory = std::move(memory), bytes](void*) mutable {
            if (const auto strong = pool.lock()) strong->give_back(std::move(memory), bytes);
          }};
}

void BufferPool::give_back(std::shared_ptr<void> memory, std::size_t bytes) {
  if (origin_.inherited()) return;
  std::vector<Spare> surplus;  // Unmapped after the lock is released.
  const std::lock_guard lock(mutex_);
  if (bytes > limit_bytes_) return;
  while (held_bytes_ + bytes > limit_bytes_ || spares_.size() == max_spares) {
    held_bytes_ -= spares_.front().bytes;
    surplus.push_back(std::move(spares_.front()));
    spares_.erase(spares_.begin());
  }
  held_bytes_ += bytes;
  spares_.push_back({std::move(memory), bytes, coarse_now(), fence_ ? fences_begun_ + 1 : 0});
  fence_if_worthwhile();
}

// A fence can keep a thread busy for as long as the GPU is, so one serves several buffers.
void BufferPool::fence_if_worthwhile() {
  if (!fence_ || fences_begun_ != fences_ended_) return;
  std::size_t count = 0;
  std::size_t bytes = 0;
  for (const Spare& spare : spares_) {
    count += spare.fences_needed > fences_ended_ ? 1 : 0;
    bytes += spare.fences_needed > fences_ended_ ? spare.bytes : 0;
  }
  if (count < 8 && bytes <= limit_bytes_ / 8) return;
  ++fences_begun_;
  run_on_worker([self = shared_from_this()] {
    try {
      self->fence_();
    } catch (const Exception&) {
      return;  // Nothing is reused from now on, and the next allocation reports what is wrong.
    }
    const std::lock_guard lock(self->mutex_);
    ++self->fences_ended_;
    self->fence_if_worthwhile();
  });
}

std::vector<BufferPool::Spare> BufferPool::take_spares() {
  const std::lock_guard lock(mutex_);
  held_bytes_ = 0;
  return std::exchange(spares_, {});
}

void BufferPool::age(TimePoint now) {
  constexpr auto keep_for = std::chrono::seconds(5);
  const NoUserCode guard;
  const std::lock_guard lock(mutex_);
  while (!spares_.empty() && now - spares_.front().since > keep_for) {
    held_bytes_ -= spares_.front().bytes;
    dispose(std::move(spares_.front().memory));
    spares_.erase(spares_.begin());
  }
}

std::shared_ptr<void> BufferPool::close() {
  const std::lock_guard lock(mutex_);
  limit_bytes_ = 0;
  held_bytes_ = 0;
  if (spares_.empty()) return nullptr;
  return std::make_shared<std::vector<Spare>>(std::exchange(spares_, {}));
}

}  // namespace manyworld::detail
