// Beacon: a page of shared memory in which the kernel announces this process's death.
//
// A dying process frees its memory before it closes its sockets, which takes half a second with
// gigabytes resident. But first of all the kernel marks the robust futexes that its threads hold.
// So one thread does nothing but hold some, in a page that peers can map and cannot write. The list
// that the kernel walks is in private memory, where a robust pthread mutex would keep its links in
// the shared page. It has one length however many peers there are, far below ROBUST_LIST_LIMIT.
#pragma once

#include <linux/futex.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <future>
#include <memory>
#include <thread>

#include "core/process.hpp"

namespace manyworld::detail {

struct BeaconPage {
  /// `word` is 0 until the holder thread has started, then that thread's id, and FUTEX_OWNER_DIED
  /// once the process has died.
  struct alignas(robust_list) Futex {
    std::atomic<std::uint32_t> word;
  };

  static constexpr std::size_t bytes = 4096;

  /// The kernel wakes only one waiter per futex, and that process may be dying too. So there are
  /// many futexes, and each watcher picks one at random.
  std::array<Futex, 256> futexes;
};

struct UnmapBeacon {
  OriginProcess origin;
  void operator()(const BeaconPage* page) const noexcept;
};

/// Maps a peer's beacon for reading. Throws Exception if the memory is not sealed, since the peer
/// could then shrink it and a read would raise SIGBUS.
std::unique_ptr<const BeaconPage, UnmapBeacon> map_beacon(const Fd& memory);

class Beacon {
 public:
  /// The process's one beacon, which lives while anybody holds it. Dropping the last reference
  /// joins its thread, and peers do not take that for a death. Throws if it cannot be made.
  static std::shared_ptr<const Beacon> share();

  Beacon();
  Beacon(const Beacon&) = delete;
  Beacon& operator=(const Beacon&) = delete;
  ~Beacon();

  /// What a peer maps.
  [[nodiscard]] const Fd& memory() const noexcept { return memory_; }

 private:
  void hold();
  void set_futexes(std::uint32_t word) noexcept;

  Fd memory_;
  std::unique_ptr<BeaconPage, UnmapBeacon> page_;
  std::promise<void> released_;
  std::future<void> until_released_ = released_.get_future();
  std::thread holder_;
};

}  // namespace manyworld::detail
