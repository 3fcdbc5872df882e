// The contents of the simulated messages, and the program's memory that holds them.
#pragma once

#include <array>
#include <numeric>
#include <optional>
#include <vector>

#include "link/wire.hpp"
#include "manyworld/message.hpp"

namespace manyworld::detail::sim {

/// The library copies a payload of this size outside its lock.
inline constexpr std::size_t bulk_payload_bytes = 18'000;
/// Metadata of this length stands for metadata that is too long for the memory reserve: allocating
/// it can throw std::bad_alloc.
inline constexpr std::size_t long_metadata_bytes = 777;

/// The sizes of a message's tensors, which are vectors of bytes.
struct Layout {
  static constexpr std::size_t max_tensors = 4;

  [[nodiscard]] std::size_t bytes() const {
    return std::accumulate(sizes.begin(), sizes.end(), std::size_t{0});
  }

  std::size_t tensors = 0;
  std::array<std::size_t, max_tensors> sizes{};
};

/// A part of a fixed run of random bytes. `offset` may be anything.
ConstBytes random_bytes(std::size_t offset, std::size_t size);

/// A payload starts with the number of its message. If there is no payload, the metadata does.
std::string metadata_of(int message, std::size_t size);
/// Empty if it has neither.
std::optional<int> number_of(const Message& message);
bool has_payload_of(std::span<const Tensor> tensors, int message, const Layout& layout);

/// Memory that a program lends to one operation.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  Bytes allocate(std::size_t bytes);
  /// Tensors for a message, whose elements are `stride` bytes apart.
  std::vector<Tensor> allocate_tensors(const Layout& layout, std::int64_t stride, Device device);
  /// Puts that message's payload into the tensors.
  void write_payload(int message, const Layout& layout, std::int64_t stride);
  [[nodiscard]] ConstBytes bytes() const noexcept { return memory_; }

  /// The program uses the memory for something else. If the library reads it from now on, the
  /// receiver gets wrong data. AddressSanitizer also reports any access at once.
  void take_back();
  [[nodiscard]] bool written_since_taken_back() const;

 private:
  std::vector<std::byte> memory_;
  bool taken_back_ = false;
};

}  // namespace manyworld::detail::sim
