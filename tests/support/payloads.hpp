// Payloads that carry a number and show any corruption, truncation or mix-up.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "support/wait.hpp"

namespace manyworld::test {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;
inline constexpr std::size_t gib = 1024 * mib;

/// Travels with its header under the default `inline_limit`.
inline constexpr std::size_t small = 64;
/// Is always offered, and takes many chunks.
inline constexpr std::size_t large = 2 * mib + 1;

/// Where `blank`, `numbered` and `patterned` put their tensors: the CPU, unless this is changed.
/// The checks below take tensors on any device.
Device payload_device();
void put_payloads_on(Device device);

/// Writes `number`, and then bytes that depend on it, on the size and on their position.
void write_pattern(std::span<std::byte> bytes, int number);

/// A uint8 tensor with unspecified contents.
Tensor blank(std::size_t bytes);
/// A uint8 tensor of at least 4 bytes that holds the pattern of `number`.
Tensor numbered(int number, std::size_t bytes = small);
/// A tensor of any shape and dtype that holds the pattern of `number`.
Tensor patterned(const Shape& shape, DType dtype, int number);
/// A zeroed uint8 tensor in a mapping of its own, which is quick to fault in.
Tensor mapped(std::size_t bytes);

/// The number of a `numbered` tensor. Fails the test unless every byte is right.
int number_in(const Tensor& tensor, Where where = Where::here());
/// The same for the one tensor of a message, or of a receive that must succeed.
int number_in(const Message& message, Where where = Where::here());
int number_in(Work<Message>& receive, Where where = Where::here());
int number_in(Work<Message>&& receive, Where where = Where::here());

void fill_bytes(const Tensor& tensor, std::uint8_t value);
bool all_bytes_are(const Tensor& tensor, std::uint8_t value);

/// How much of a zeroed buffer a running transfer of a pattern has filled, in thousandths.
int written_per_mille(const Tensor& buffer);

/// Where each element lies, in row-major order, in bytes from `data()`. It shares no code with the
/// library's strided copies, and so can judge them.
std::vector<std::ptrdiff_t> element_offsets(const Tensor& tensor);
/// Whether shape, dtype, kind of device and values agree, whatever the layouts.
bool same_values(const Tensor& left, const Tensor& right);

}  // namespace manyworld::test
