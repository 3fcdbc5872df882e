// The memory reserve: mappings that are never touched, and so cost address space but no RAM.
#include "core/memory_reserve.hpp"

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <thread>

namespace manyworld::detail {
namespace {

constexpr std::size_t reserve_piece_bytes = std::size_t{512} << 10U;
constexpr int reserve_piece_count = 32;
constexpr Duration longest_wait_for_memory = std::chrono::seconds(2);

// There is no mutex, since a forked child could inherit it locked.
constinit std::array<std::atomic<void*>, reserve_piece_count> reserve_pieces{};
constinit std::atomic<int> reserve_pieces_held{0};

}  // namespace

bool refill_memory_reserve() noexcept {
  if (reserve_pieces_held.load(std::memory_order_relaxed) == reserve_piece_count) return true;
  for (std::atomic<void*>& piece : reserve_pieces) {
    if (piece != nullptr) continue;
    // Writable, so that it also counts where the kernel does not overcommit.
    void* memory = mmap(nullptr, reserve_piece_bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return 2 * reserve_pieces_held >= reserve_piece_count;
    if (void* empty = nullptr; piece.compare_exchange_strong(empty, memory)) {
      ++reserve_pieces_held;
    } else {
      munmap(memory, reserve_piece_bytes);
    }
  }
  return true;
}

bool make_room(TimePoint first_failure) noexcept {
  if (Clock::now() - first_failure > longest_wait_for_memory) return false;
  for (std::atomic<void*>& piece : reserve_pieces) {
    if (void* memory = piece.exchange(nullptr)) {
      --reserve_pieces_held;
      munmap(memory, reserve_piece_bytes);
      return true;
    }
  }
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return true;
}

}  // namespace manyworld::detail
