// The contents of the simulated messages, and the program's memory that holds them.
#include "payload.hpp"

#include <sanitizer/asan_interface.h>

#include <cstring>

#include "random.hpp"

namespace manyworld::detail::sim {
namespace {

constexpr std::byte taken_back_filler{0xdd};

/// Valid until the next call.
ConstBytes payload_of(int message, std::size_t size) {
  static std::array<std::byte, bulk_payload_bytes> payload;
  std::memcpy(payload.data(), random_bytes(static_cast<std::size_t>(message) * 37, size).data(),
              size);
  std::memcpy(payload.data(), &message, sizeof message);
  return {payload.data(), size};
}

}  // namespace

ConstBytes random_bytes(std::size_t offset, std::size_t size) {
  constexpr std::size_t period = 4093;
  static const auto bytes = [] {
    std::array<std::byte, period + bulk_payload_bytes> made{};
    Random random(0);
    for (std::size_t i = 0; i < made.size(); ++i) {
      made[i] = i < period ? static_cast<std::byte>(random.below(256)) : made[i - period];
    }
    return made;
  }();
  return ConstBytes(bytes).subspan(offset % period, size);
}

std::string metadata_of(int message, std::size_t size) {
  return {reinterpret_cast<const char*>(payload_of(message, size).data()), size};
}

std::optional<int> number_of(const Message& message) {
  int number = 0;
  if (message.tensors.empty()) {
    if (message.metadata.size() < sizeof number) return {};
    std::memcpy(&number, message.metadata.data(), sizeof number);
    return number;
  }
  const Tensor& first = message.tensors[0];
  if (first.nbytes() < sizeof number) return {};
  const Bytes bytes = std::as_writable_bytes(std::span(&number, 1));
  const auto stride = static_cast<std::size_t>(first.strides()[0]);
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = static_cast<const std::byte*>(first.data())[i * stride];
  }
  return number;
}

bool has_payload_of(std::span<const Tensor> tensors, int message, const Layout& layout) {
  if (tensors.size() != layout.tensors) return false;
  ConstBytes expected = payload_of(message, layout.bytes());
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const std::size_t size = layout.sizes[index];
    if (tensors[index].nbytes() != size) return false;
    if (size == 0) continue;
    const auto* data = static_cast<const std::byte*>(tensors[index].data());
    const auto stride = static_cast<std::size_t>(tensors[index].strides()[0]);
    if (stride == 1 && std::memcmp(data, expected.data(), size) != 0) return false;
    for (std::size_t i = 0; stride != 1 && i < size; ++i) {
      if (data[i * stride] != expected[i]) return false;
    }
    expected = expected.subspan(size);
  }
  return true;
}

Buffer::~Buffer() { ASAN_UNPOISON_MEMORY_REGION(memory_.data(), memory_.size()); }

Bytes Buffer::allocate(std::size_t bytes) {
  // A multiple of 8, so that it is never taken for the allocation of long metadata.
  memory_.reserve((bytes + 8) / 8 * 8);
  memory_.resize(bytes);
  return memory_;
}

std::vector<Tensor> Buffer::allocate_tensors(const Layout& layout, std::int64_t stride,
                                             Device device) {
  std::byte* next = allocate(layout.bytes() * static_cast<std::size_t>(stride)).data();
  std::vector<Tensor> tensors;
  tensors.reserve(layout.tensors);
  for (std::size_t index = 0; index < layout.tensors; ++index) {
    const auto size = static_cast<std::int64_t>(layout.sizes[index]);
    tensors.push_back(Tensor::borrow(next, {size}, uint8, {stride}, device));
    next += size * stride;
  }
  return tensors;
}

void Buffer::write_payload(int message, const Layout& layout, std::int64_t stride) {
  const ConstBytes payload = payload_of(message, layout.bytes());
  if (stride == 1) return void(std::copy(payload.begin(), payload.end(), memory_.begin()));
  for (std::size_t i = 0; i < payload.size(); ++i) {
    memory_[i * static_cast<std::size_t>(stride)] = payload[i];
  }
}

void Buffer::take_back() {
  if (std::exchange(taken_back_, true) || memory_.empty()) return;
  std::memset(memory_.data(), static_cast<int>(taken_back_filler), memory_.size());
  ASAN_POISON_MEMORY_REGION(memory_.data(), memory_.size());
}

bool Buffer::written_since_taken_back() const {
  if (!taken_back_ || memory_.empty()) return false;
  ASAN_UNPOISON_MEMORY_REGION(memory_.data(), memory_.size());
  return memory_[0] != taken_back_filler ||
         std::memcmp(memory_.data(), memory_.data() + 1, memory_.size() - 1) != 0;
}

}  // namespace manyworld::detail::sim
