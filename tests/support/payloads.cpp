// Writes and checks payloads a block at a time, so that gigabytes are quick in any build.
#include "support/payloads.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

namespace manyworld::test {
namespace {

/// A prime, so that blocks never line up with chunks or pages.
constexpr std::size_t block_size = 4093;

/// The blocks of one pattern. They differ only in their first word: the number plus their index.
class Blocks {
 public:
  Blocks(int number, std::size_t total)
      : number_(static_cast<std::uint32_t>(number)),
        block_(std::clamp(total, sizeof(number_), block_size)) {
    std::uint64_t state = (std::uint64_t{number_} << 32U) ^ total;
    for (std::uint8_t& byte : block_) {
      state = state * 6364136223846793005U + 1442695040888963407U;
      byte = static_cast<std::uint8_t>(state >> 56U);
    }
  }

  const std::uint8_t* at(std::size_t offset) {
    const auto stamp = static_cast<std::uint32_t>(number_ + offset / block_size);
    std::memcpy(block_.data(), &stamp, sizeof(stamp));
    return block_.data();
  }

 private:
  std::uint32_t number_;
  std::vector<std::uint8_t> block_;
};

std::size_t element_size(const Tensor& tensor) {
  return std::size_t{tensor.dtype().bits} * tensor.dtype().lanes / 8;
}

bool on_gpu(const Tensor& tensor) { return tensor.device().type != DeviceType::cpu; }

std::atomic<Device> chosen_device{Device{}};

}  // namespace

Device payload_device() { return chosen_device; }
void put_payloads_on(Device device) { chosen_device = device; }

void write_pattern(std::span<std::byte> bytes, int number) {
  Blocks blocks(number, bytes.size());
  for (std::size_t at = 0; at < bytes.size(); at += block_size) {
    std::memcpy(&bytes[at], blocks.at(at), std::min(block_size, bytes.size() - at));
  }
}

Tensor blank(std::size_t bytes) {
  return Tensor::empty({static_cast<std::int64_t>(bytes)}, uint8, payload_device());
}

Tensor numbered(int number, std::size_t bytes) {
  return patterned({static_cast<std::int64_t>(bytes)}, uint8, number);
}

Tensor patterned(const Shape& shape, DType dtype, int number) {
  Tensor tensor = Tensor::empty(shape, dtype);
  write_pattern(tensor.bytes(), number);
  return payload_device() == Device{} ? tensor : tensor.to(payload_device());
}

Tensor mapped(std::size_t bytes) {
  void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) give_up("cannot map " + std::to_string(bytes) + " bytes");
  ::madvise(data, bytes, MADV_HUGEPAGE);
  const std::shared_ptr<void> owner(data, [bytes](void* start) { ::munmap(start, bytes); });
  return Tensor::adopt(data, owner, {static_cast<std::int64_t>(bytes)}, uint8);
}

int number_in(const Tensor& tensor, Where where) {
  if (on_gpu(tensor)) return number_in(tensor.to({}), where);
  const std::span<const std::byte> bytes = tensor.bytes();
  int number = 0;
  if (bytes.size() < sizeof(number)) give_up("not numbered: " + to_string(tensor.spec()), where);
  std::memcpy(&number, bytes.data(), sizeof(number));
  Blocks blocks(number, bytes.size());
  for (std::size_t at = 0; at < bytes.size(); at += block_size) {
    if (std::memcmp(&bytes[at], blocks.at(at), std::min(block_size, bytes.size() - at)) != 0) {
      give_up("payload " + std::to_string(number) + ", " + to_string(tensor.spec()) +
                  ", is corrupt in the block at " + std::to_string(at),
              where);
    }
  }
  return number;
}

int number_in(const Message& message, Where where) {
  if (message.tensors.size() != 1) give_up("expected a message of one tensor", where);
  return number_in(message.tensors.front(), where);
}

int number_in(Work<Message>& receive, Where where) {
  return number_in(finish(receive, where), where);
}

int number_in(Work<Message>&& receive, Where where) { return number_in(receive, where); }

void fill_bytes(const Tensor& tensor, std::uint8_t value) {
  if (on_gpu(tensor)) {
    const Tensor filled = Tensor::empty(tensor.spec().shape, tensor.dtype());
    fill_bytes(filled, value);
    return tensor.copy_from(filled);
  }
  if (tensor.nbytes() > 0) std::memset(tensor.bytes().data(), value, tensor.nbytes());
}

bool all_bytes_are(const Tensor& tensor, std::uint8_t value) {
  if (on_gpu(tensor)) return all_bytes_are(tensor.to({}), value);
  const std::span<const std::byte> bytes = tensor.bytes();
  return bytes.empty() || (bytes.front() == std::byte{value} &&
                           std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

// It looks at memory that the library is writing, so the race is the point.
[[gnu::no_sanitize_thread]] int written_per_mille(const Tensor& buffer) {
  const auto* words = static_cast<const volatile std::uint64_t*>(buffer.data());
  const std::size_t step = buffer.nbytes() / sizeof(std::uint64_t) / 1000;
  int written = 0;
  for (std::size_t i = 0; i < 1000; ++i) written += words[i * step] != 0 ? 1 : 0;
  return written;
}

std::vector<std::ptrdiff_t> element_offsets(const Tensor& tensor) {
  std::vector<std::ptrdiff_t> offsets{0};
  for (std::size_t dim = 0; dim < tensor.shape().size(); ++dim) {
    const std::int64_t extent = tensor.shape()[dim];
    const auto step = tensor.strides()[dim] * static_cast<std::ptrdiff_t>(element_size(tensor));
    std::vector<std::ptrdiff_t> inner;
    inner.reserve(offsets.size() * static_cast<std::size_t>(extent));
    for (const std::ptrdiff_t outer : offsets) {
      for (std::int64_t index = 0; index < extent; ++index) inner.push_back(outer + index * step);
    }
    offsets = std::move(inner);
  }
  return offsets;
}

bool same_values(const Tensor& left, const Tensor& right) {
  if (on_gpu(left) && on_gpu(right)) return same_values(left.to({}), right.to({}));
  if (left.spec() != right.spec()) return false;
  if (left.nbytes() == 0) return true;
  const auto* left_data = static_cast<const std::byte*>(left.data());
  const auto* right_data = static_cast<const std::byte*>(right.data());
  if (left.is_contiguous() && right.is_contiguous()) {
    return std::memcmp(left_data, right_data, left.nbytes()) == 0;
  }
  const std::size_t size = element_size(left);
  return std::ranges::equal(element_offsets(left), element_offsets(right),
                            [&](std::ptrdiff_t in_left, std::ptrdiff_t in_right) {
                              return std::memcmp(left_data + in_left, right_data + in_right,
                                                 size) == 0;
                            });
}

}  // namespace manyworld::test
