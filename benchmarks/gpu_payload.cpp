// Writes and checks a GPU tensor's pattern through host memory.
#include "gpu_payload.hpp"

#include <cstring>
#include <stdexcept>

namespace manyworld::bench {
namespace {

/// Never zero, and with no short period, so that a missing or misplaced chunk shows.
Tensor pattern(std::int64_t size, std::uint32_t seed) {
  Tensor tensor = Tensor::empty({size}, uint8);
  std::uint32_t state = seed;
  for (std::byte& byte : tensor.bytes()) {
    state = state * 2654435761U + 1;
    byte = static_cast<std::byte>(state >> 24U | 1U);
  }
  return tensor;
}

}  // namespace

GpuPayload::GpuPayload(Device device, std::size_t bytes)
    : tensor_(Tensor::empty({static_cast<std::int64_t>(bytes)}, uint8, device)) {
  clear();
}

void GpuPayload::fill(std::uint32_t seed) const {
  tensor_.copy_from(pattern(tensor_.numel(), seed));
}

void GpuPayload::clear() const { tensor_.copy_from(Tensor::zeros({tensor_.numel()}, uint8)); }

void GpuPayload::check(std::uint32_t seed) const {
  const Tensor found = tensor_.to({});
  const Tensor expected = pattern(tensor_.numel(), seed);
  if (std::memcmp(found.data(), expected.data(), found.nbytes()) != 0) {
    throw std::runtime_error("a payload arrived wrong");
  }
}

}  // namespace manyworld::bench
