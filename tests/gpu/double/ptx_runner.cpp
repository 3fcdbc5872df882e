// Runs the instructions of a PTX kernel. It is built without the sanitizers, for speed, and checks
// each access of the kernel's itself.
#include <algorithm>
#include <cstring>

#include "control.hpp"
#include "ptx.hpp"

namespace gpu_double {
namespace {

/// With constant sizes the compiler inlines memcpy, which a sanitizer would otherwise intercept.
void copy_element(void* to, const void* from, std::size_t bytes) {
  if (bytes == 8) std::memcpy(to, from, 8);
  if (bytes == 4) std::memcpy(to, from, 4);
  if (bytes == 2) std::memcpy(to, from, 2);
  if (bytes == 1) std::memcpy(to, from, 1);
}

/// The windows of the last few accesses.
class RecentWindows {
 public:
  RecentWindows(const FindWindow& find_window, bool store) : find_(find_window), store_(store) {}

  std::byte* at(std::uint64_t address, std::size_t size) {
    if ((address & (size - 1)) != 0) violation("a kernel uses a misaligned address");
    for (;; oldest_ ^= 1U) {
      for (const Window& window : windows_) {
        const std::uint64_t offset = address - window.address;
        if (offset < window.size && size <= window.size - offset) return window.data + offset;
      }
      windows_[oldest_] = find_(address, size, store_);
    }
  }

 private:
  const FindWindow& find_;
  bool store_;
  std::array<Window, 2> windows_{};
  std::size_t oldest_ = 0;
};

std::size_t run_thread(const Instruction* code, std::uint64_t* registers, RecentWindows& loads,
                       RecentWindows& stores) {
  using Op = Instruction::Op;
  std::size_t stored = 0;
  for (const Instruction* next = code;;) {
    const Instruction& now = *next++;
    if ((registers[now.guard] == 0) != now.negated) continue;
    const auto operand = [&](std::size_t i) -> std::uint64_t& {
      return registers[now.operands[i]];
    };
    const auto give = [&](std::uint64_t value) {
      operand(0) = value & (~std::uint64_t{0} >> (64 - 8 * now.bytes));
    };
    switch (now.op) {
      case Op::move:
        give(operand(1));
        break;
      case Op::add:
        give(operand(1) + operand(2));
        break;
      case Op::multiply_add:
        give(operand(1) * operand(2) + operand(3));
        break;
      case Op::divide:
        give(operand(1) / operand(2));
        break;
      case Op::remainder:
        give(operand(1) % operand(2));
        break;
      case Op::equal:
        give(operand(1) == operand(2) ? 1 : 0);
        break;
      case Op::at_least:
        give(operand(1) >= operand(2) ? 1 : 0);
        break;
      case Op::branch:
        next = code + operand(0);
        break;
      case Op::leave:
        return stored;
      case Op::load: {
        const std::byte* data =
            loads.at(operand(now.elements) + operand(now.elements + 1), now.elements * now.bytes);
        for (std::size_t i = 0; i < now.elements; ++i) {
          std::uint64_t value = 0;
          copy_element(&value, data + i * now.bytes, now.bytes);
          operand(i) = value;
        }
        break;
      }
      case Op::store: {
        std::byte* data = stores.at(operand(0) + operand(1), now.elements * now.bytes);
        for (std::size_t i = 0; i < now.elements; ++i) {
          copy_element(data + i * now.bytes, &operand(2 + i), now.bytes);
        }
        stored += now.elements * now.bytes;
        break;
      }
    }
  }
}

}  // namespace

std::size_t run_block(const PtxKernel& kernel, std::span<const std::uint64_t> parameters,
                      unsigned block, unsigned threads, const FindWindow& find_window) {
  std::vector<std::uint64_t> registers = kernel.registers;
  std::ranges::copy(parameters, registers.begin() + PtxKernel::first_parameter);
  registers[PtxKernel::block_index] = block;
  registers[PtxKernel::thread_count] = threads;
  RecentWindows loads(find_window, false);
  RecentWindows stores(find_window, true);
  std::size_t stored = 0;
  for (unsigned thread = threads; thread-- > 0;) {
    registers[PtxKernel::thread_index] = thread;
    stored += run_thread(kernel.code.data(), registers.data(), loads, stores);
  }
  return stored;
}

}  // namespace gpu_double
