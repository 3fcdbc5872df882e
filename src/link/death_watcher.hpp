// DeathWatcher: waits for a peer's beacon to announce its death.
//
// All the watchers of a process share their threads. One thread sleeps on up to 127 beacons, and
// any number of sessions with one process count as one. Where there is no futex_waitv (before Linux
// 5.16, or under some seccomp profiles) the thread looks every few milliseconds instead.
#pragma once

#include <memory>

#include "core/process.hpp"
#include "core/workers.hpp"

namespace manyworld::detail {

class DeathWatcher {
 public:
  /// Calls `on_death` at most once, on any thread and under a lock, so it should only post a job.
  /// Throws if `beacon` is not a beacon's memory, or if there is no thread to be had.
  DeathWatcher(const Fd& beacon, Job on_death);
  DeathWatcher(const DeathWatcher&) = delete;
  DeathWatcher& operator=(const DeathWatcher&) = delete;
  /// No call follows it. It may have to join a thread.
  ~DeathWatcher();

  /// Whether the peer has set its beacon up, so that its death would be reported.
  [[nodiscard]] bool armed() const noexcept;

 private:
  struct WatchedPeer;
  class WaiterThread;
  struct Registry;

  Job on_death_;
  std::shared_ptr<WaiterThread> waiter_;
  WatchedPeer* peer_ = nullptr;
};

}  // namespace manyworld::detail
