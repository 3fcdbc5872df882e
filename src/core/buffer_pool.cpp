// Reuses large receive buffers, since touching fresh pages costs more than the copy.
#include "core/buffer_pool.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cerrno>

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t min_bytes = 512;

/// Eight sizes per power of two, so that messages of similar size share buffers.
std::size_t size_class(std::size_t bytes) {
  const std::size_t step = std::bit_floor(bytes) / 8;
  return (bytes + step - 1) / step * step;
}

}  // namespace

BufferPool::BufferPool(std::shared_ptr<SpareBuffers> spares, std::size_t limit_bytes, Device device)
    : spares_(std::move(spares)),
      owner_(std::make_shared<SpareBuffers::Owner>(SpareBuffers::Owner{device, limit_bytes})) {}

BufferPool::BufferPool(std::size_t limit_bytes)
    : BufferPool(std::make_shared<SpareBuffers>(std::make_shared<MemoryBudget>(limit_bytes)),
                 limit_bytes) {}

std::shared_ptr<void> BufferPool::map(std::size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    throw_error(Errc::resource_exhausted, "cannot allocate ", bytes, " bytes: ", errno_text(errno));
  }
  madvise(memory, bytes, MADV_HUGEPAGE);
  return {memory, [bytes](void* start) { munmap(start, bytes); }};
}

std::shared_ptr<void> BufferPool::take(std::size_t bytes, const Source& source) const {
  bytes = size_class(std::max(bytes, min_bytes));
  std::shared_ptr<void> memory = spares_->take(owner_->device, bytes);
  if (!memory) memory = before_spares([&] { return source(bytes); });
  void* start = memory.get();
  return {start, [weak = std::weak_ptr(spares_), owner = owner_, memory = std::move(memory),
                  bytes](void*) mutable {
            if (const auto spares = weak.lock()) spares->give_back(owner, std::move(memory), bytes);
          }};
}

}  // namespace manyworld::detail
