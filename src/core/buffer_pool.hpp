// Reuses large receive buffers, since touching fresh pages costs more than the copy.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "core/spare_buffers.hpp"

namespace manyworld::detail {

/// Memory of one device. It takes any spare of that device, and keeps up to `limit_bytes` of the
/// buffers that it has handed out as spares. Thread-safe.
class BufferPool {
 public:
  /// Smaller buffers in host memory are left to malloc.
  static constexpr std::size_t smallest = std::size_t{128} << 10U;
  using Source = std::function<std::shared_ptr<void>(std::size_t bytes)>;

  BufferPool(std::shared_ptr<SpareBuffers> spares, std::size_t limit_bytes, Device device = {});
  /// A pool that shares its spares with no other. Only `age` ages them.
  explicit BufferPool(std::size_t limit_bytes);

  /// Memory that comes back here when it is dropped. `source` makes memory on the pool's device.
  /// Throws Exception.
  std::shared_ptr<void> take(std::size_t bytes, const Source& source = map) const;
  /// Page-aligned host memory, outside any pool.
  static std::shared_ptr<void> map(std::size_t bytes);

  /// Calls `allocate`. If that finds no memory, it frees all spares and calls it again.
  template <class F>
  auto before_spares(const F& allocate) const {
    try {
      return allocate();
    } catch (const Exception& error) {
      if (error.code() != Errc::resource_exhausted || !spares_->drop_all()) throw;
    }
    return allocate();
  }

  /// Frees what has lain unused for a few seconds.
  void age(TimePoint now) const { spares_->age(now); }
  /// Keeps nothing from now on. Returns what it held, for the caller to drop where it may block.
  [[nodiscard]] std::shared_ptr<void> close() const { return spares_->close(*owner_); }

 private:
  std::shared_ptr<SpareBuffers> spares_;
  std::shared_ptr<SpareBuffers::Owner> owner_;
};

}  // namespace manyworld::detail
