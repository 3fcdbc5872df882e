// GpuPayload: a tensor on a GPU, with a pattern that is written and checked outside timed loops.
#pragma once

#include <cstddef>
#include <cstdint>
#include <manyworld/tensor.hpp>
#include <span>

namespace manyworld::bench {

/// Unlike Payload it has no number per message: the copies to and from the host would cost as much
/// as the transfer that is timed.
class GpuPayload {
 public:
  /// Starts out cleared.
  GpuPayload(Device device, std::size_t bytes);

  [[nodiscard]] const Tensor& tensor() const { return tensor_; }
  /// For `Endpoint::bind`. The CPU cannot read it.
  [[nodiscard]] std::span<std::byte> memory() const {
    return {static_cast<std::byte*>(tensor_.data()), tensor_.nbytes()};
  }

  void fill(std::uint32_t seed) const;
  /// Wipes the memory, so that only a whole receive can pass `check`.
  void clear() const;
  /// Throws unless every byte is as `fill(seed)` leaves it.
  void check(std::uint32_t seed) const;

 private:
  Tensor tensor_;
};

}  // namespace manyworld::bench
