// An interpreter for the part of PTX that Manyworld's kernel uses.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace gpu_double {

/// Addresses that a kernel may use, and where their bytes really are.
struct Window {
  std::uint64_t address = 0;
  std::size_t size = 0;
  std::byte* data = nullptr;
};
/// The allocation in which an access lies. It does not return if the access is illegal.
using FindWindow = std::function<Window(std::uint64_t address, std::size_t size, bool store)>;

struct Instruction {
  enum class Op {
    move,
    add,
    multiply_add,
    divide,
    remainder,
    equal,
    at_least,
    branch,
    leave,
    load,
    store
  };

  Op op = Op::leave;
  /// It runs if this register is true, or with `negated` if it is false.
  std::size_t guard = 0;
  bool negated = false;
  /// Registers, in the order of the text. Numbers and labels have a register too.
  std::array<std::size_t, 6> operands{};
  /// The size of its result, or of each element that it loads or stores.
  std::size_t bytes = 0;
  std::size_t elements = 1;
};

struct PtxKernel {
  /// The registers that every kernel has. Its parameters come next.
  enum Register : std::size_t { always, thread_index, thread_count, block_index, first_parameter };

  std::vector<std::size_t> parameter_bytes;
  /// What each holds at the start.
  std::vector<std::uint64_t> registers;
  std::vector<Instruction> code;
};

/// Nothing if `text` has no such entry. An instruction that is not modelled fails the test.
std::optional<PtxKernel> parse_kernel(const std::string& text, const std::string& name);

/// Runs the threads of one block, last first. Returns the bytes that they have stored.
std::size_t run_block(const PtxKernel& kernel, std::span<const std::uint64_t> parameters,
                      unsigned block, unsigned threads, const FindWindow& find_window);

}  // namespace gpu_double
