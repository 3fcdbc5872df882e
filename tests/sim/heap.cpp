// The simulator's `new` and `delete`: allocations that the seed can fail, and freed memory that is
// overwritten.
//
// Only what can fail in the shipped library fails here: the memory of tensors, and long metadata.
// Everything else has the memory reserve behind it.
#include <malloc.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <new>

#include "core/recycled.hpp"
#include "simulation.hpp"

namespace manyworld::detail::sim {
namespace {

Process* running_process() {
  return Simulation::current != nullptr ? scheduler().running() : nullptr;
}

/// Whether it is for a copy of long metadata, or for a buffer that grows to hold its frame.
bool is_for_long_metadata(std::size_t bytes) {
  if (bytes <= long_metadata_bytes || bytes >= 4096) return false;
  return bytes == long_metadata_bytes + 1 ||
         (running_process() != nullptr && running_process()->sending_long_metadata);
}

bool allocation_fails(Counter kind) {
  Process* process = running_process();
  if (process == nullptr || !process->runs_short()) return false;
  count(kind);
  trace({}, "FAULT: an allocation fails on machine ", process->machine());
  return true;
}

/// Overwrites the memory and keeps it from reuse for a while, so that a use after free reads
/// nonsense. AddressSanitizer does better by itself.
void quarantine(void* memory, std::size_t bytes) noexcept {
  if (!recycling_enabled || memory == nullptr) return std::free(memory);
  constexpr std::size_t most_overwritten = 1024;
  static constinit std::array<void*, 64> waiting{};
  static constinit std::size_t next = 0;
  std::memset(memory, 0xdb, std::min(bytes, most_overwritten));
  std::free(std::exchange(waiting[next++ % waiting.size()], memory));
}

}  // namespace
}  // namespace manyworld::detail::sim

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  namespace sim = manyworld::detail::sim;
  if (sim::is_for_long_metadata(bytes) && sim::allocation_fails(sim::Counter::bad_alloc))
    throw std::bad_alloc();
  void* memory = std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

[[gnu::noinline]] void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  namespace sim = manyworld::detail::sim;
  if (sim::allocation_fails(sim::Counter::failed_tensor_allocation)) return nullptr;
  return std::malloc(bytes);
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  manyworld::detail::sim::quarantine(memory, malloc_usable_size(memory));
}

[[gnu::noinline]] void operator delete(void* memory, std::size_t bytes) noexcept {
  manyworld::detail::sim::quarantine(memory, bytes);
}
