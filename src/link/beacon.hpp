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
  /// 0 while the beacon is unlit, then the holder's thread id, and at last FUTEX_OWNER_DIED.
  struct alignas(robust_list) Seat {
    std::atomic<std::uint32_t> word;
  };

  static constexpr std::size_t bytes = 4096;

  /// The kernel wakes one waiter per word, who may be dying too. So watchers spread out.
  std::array<Seat, 256> seats;
};

struct UnmapBeacon {
  Birth birth;
  void operator()(const BeaconPage* page) const noexcept;
};

/// Maps a peer's beacon for reading. Throws Exception unless that can never raise SIGBUS.
std::unique_ptr<const BeaconPage, UnmapBeacon> map_beacon(const Fd& memory);

class Beacon {
 public:
  /// The process's one beacon, which lives while anybody holds it. Letting go last joins its
  /// thread, and announces nothing. Throws if it cannot be made.
  static std::shared_ptr<const Beacon> share();

  Beacon();
  Beacon(const Beacon&) = delete;
  Beacon& operator=(const Beacon&) = delete;
  ~Beacon();

  /// What a peer maps.
  [[nodiscard]] const Fd& memory() const noexcept { return memory_; }

 private:
  void hold();
  void set_seats(std::uint32_t word) noexcept;

  Fd memory_;
  std::unique_ptr<BeaconPage, UnmapBeacon> page_;
  std::promise<void> released_;
  std::future<void> until_released_ = released_.get_future();
  std::thread holder_;
};

}  // namespace manyworld::detail
