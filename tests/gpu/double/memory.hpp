// GPU memory: addresses that fault on the CPU, and the hidden pages that hold their bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>

#include "context.hpp"
#include "system.hpp"

namespace gpu_double {

/// What `cuMemCreate` makes and other processes import. Its owners are its handle and its mappings.
struct Shareable;

/// What `cuMemPoolCreate` makes.
struct MemoryPool;

/// A range of addresses that the driver knows.
struct Block {
  enum class Kind { device, pinned, mapped };

  Kind kind = Kind::device;
  Context* context = nullptr;
  CUdeviceptr address = 0;
  std::size_t size = 0;
  Pages bytes{};
  /// For `device`: keeps the addresses from other uses.
  Pages addresses{};
  /// For `device`: the pool that it came from, if any.
  MemoryPool* pool = nullptr;
  /// For `mapped`: the memory, and the devices that were given access.
  std::shared_ptr<Shareable> shareable{};
  std::set<int> readers{};
  std::set<int> writers{};
  std::atomic<bool> freed{false};
};

/// The memory that one piece of queued work uses.
class Region {
 public:
  Region() = default;
  Region(std::shared_ptr<Block> block, std::byte* data) : block_(std::move(block)), data_(data) {}

  /// Where the bytes really are. Fails the test if they have been freed or unmapped.
  [[nodiscard]] std::byte* data() const;
  /// Null for ordinary host memory.
  [[nodiscard]] const Block* block() const { return block_.get(); }

 private:
  std::shared_ptr<Block> block_;
  std::byte* data_ = nullptr;
};

/// Whether it is another GPU's own memory, which `user` has not mapped.
inline bool is_on_another_gpu(const Region& region, const Context& user) {
  const Block* block = region.block();
  return block != nullptr && block->kind == Block::Kind::device && block->context != &user;
}

enum class Use { read, write };

/// Needs the lock. Nothing if the range leaves its allocation or `user` has no access to it.
std::optional<Region> find_region(CUdeviceptr address, std::size_t size, const Context& user,
                                  Use use);

}  // namespace gpu_double
