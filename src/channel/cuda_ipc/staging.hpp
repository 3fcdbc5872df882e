// GPU memory that two processes map. It is reference-counted by the driver, so either may die.
#pragma once

#include <cstddef>
#include <memory>

#include "gpu/cuda/driver.hpp"

namespace manyworld::detail {

/// Its calls may block, and throw Exception.
class Staging {
 public:
  /// At least `bytes`.
  static std::unique_ptr<Staging> create(const Gpu& gpu, std::size_t bytes);
  /// `descriptor` and `bytes` are the creator's.
  static std::unique_ptr<Staging> import(const Gpu& gpu, const Fd& descriptor, std::size_t bytes);

  Staging(const Gpu& gpu, std::size_t bytes) : gpu_(gpu), bytes_(bytes) {}
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  [[nodiscard]] Fd share() const;
  [[nodiscard]] std::span<std::byte> memory() const noexcept {
    return {reinterpret_cast<std::byte*>(address_), bytes_};
  }

 private:
  void map();

  const Gpu& gpu_;
  std::size_t bytes_;
  CUmemGenericAllocationHandle handle_ = 0;
  bool has_handle_ = false;
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
};

}  // namespace manyworld::detail
