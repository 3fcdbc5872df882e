// Slabs: cuts buffers out of large allocations, for memory that is too costly to free.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>

namespace manyworld::detail {

/// It grows only when no gap is large enough, and by powers of two, so it stays within a small
/// multiple of the most that was ever in use. Thread-safe.
class Slabs {
 public:
  static constexpr std::size_t alignment = 512;
  static constexpr std::size_t smallest_slab = std::size_t{2} << 20U;
  /// Makes a slab, or throws Exception.
  using Source = std::function<std::shared_ptr<void>(std::size_t bytes)>;

  explicit Slabs(Source source) : source_(std::move(source)) {}

  /// Throws Exception. It blocks only if it calls the source.
  [[nodiscard]] void* take(std::size_t bytes);
  /// With the `bytes` that were asked for.
  void give_back(void* start, std::size_t bytes);
  [[nodiscard]] bool has_unused();
  /// A slab of which nothing is in use, for the caller to drop, or else null.
  [[nodiscard]] std::shared_ptr<void> remove_unused();

 private:
  using Address = std::uintptr_t;
  struct Slab {
    std::shared_ptr<void> memory;
    std::size_t bytes;
  };

  [[nodiscard]] Slab make_slab(std::size_t least_bytes) const;
  // These need the lock.
  std::map<Address, Slab>::iterator find_unused();
  void add_gap(Address start, std::size_t bytes);
  /// Returns its size.
  std::size_t remove_gap(Address start);

  const Source source_;
  std::mutex mutex_;
  std::map<Address, Slab> slabs_;
  /// Each gap is in both.
  std::map<Address, std::size_t> gaps_;
  std::set<std::pair<std::size_t, Address>> gaps_by_size_;
};

}  // namespace manyworld::detail
