// GpuGate: keeps apart the kinds of work on one GPU that would block or spoil each other.
//
// A free waits for every kernel on the GPU, and holds up the process's launches meanwhile. An NCCL
// kernel waits for the peer's launch. So two processes deadlock if each frees while it owes the
// other a launch. Frees, waits for the whole GPU and NCCL's connecting also spoil the capture of a
// CUDA graph, which is what a pause is for.
//
//     a hold for    is never held together with
//     launch        free
//     free          launch, pause
//     fence         pause
//     connect       pause
//
// A launch and a connect involve a peer, so they never wait here: they are refused, the peer is
// told to give its own hold back, and both try again. So no wait here leads to another process's.
#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "core/time.hpp"
#include "manyworld/dtype.hpp"

namespace manyworld::detail {

/// Every call is thread-safe. A thread that has a hold must not make a call that blocks.
class GpuGate {
  enum class Use : std::uint8_t { stopped, launch, connect, fence, free, pause };
  struct Release {
    Use use;
    void operator()(GpuGate* gate) const noexcept { gate->release(use); }
  };

 public:
  /// Null if it was refused. Any thread may drop it, which does not block.
  using Hold = std::unique_ptr<GpuGate, Release>;

  /// So many stopped communicators are freed although NCCL is busy.
  static constexpr std::size_t max_parked = 8;

  /// It lives as long as the process.
  static GpuGate& of(Device device);

  // These do not block.

  /// From when a communicator is stopped until it is free.
  [[nodiscard]] Hold add_stopped();
  /// From before a launch is promised to a peer until its kernel has left the stream.
  [[nodiscard]] Hold try_launch();
  /// While NCCL's own threads may allocate memory or wait for a stream.
  [[nodiscard]] Hold try_connect();
  /// Whether a pause is held or asked for.
  [[nodiscard]] bool paused();

  // These block, all but `pause` and `free_stopped` for as long as a pause lasts.

  /// Around a wait for the whole GPU. Launches go on.
  [[nodiscard]] Hold fence();
  /// Around calls that free, as many as there are to make. It gets in under steady traffic too.
  [[nodiscard]] Hold free();
  /// The same for a communicator that has just been stopped. It is parked for a moment, and then
  /// until NCCL is idle on this GPU or `max_parked` are parked.
  [[nodiscard]] Hold free_when_idle();
  /// Ends the parking, and returns when no communicator is stopped or there is a pause.
  void free_stopped();
  /// Null if what is under way has not finished by `deadline`.
  [[nodiscard]] Hold pause(TimePoint deadline);

 private:
  /// A thread that waits to free.
  struct Waiter {
    /// A parked one waits at least until then.
    TimePoint ripe_at;
    bool admitted = false;
  };

  int& holds(Use use) { return holds_.at(static_cast<std::size_t>(use)); }
  Hold take(Use use);
  void release(Use use) noexcept;
  Hold wait_to_free(std::vector<Waiter*>& queue);
  /// Moves the waiters on as far as they can go. Returns when to call it again at the latest.
  TimePoint advance(TimePoint now);
  TimePoint unpark(TimePoint now);
  void admit_waiters(TimePoint now);

  std::mutex mutex_;
  std::condition_variable changed_;
  /// That of `pause` includes those that still wait.
  std::array<int, static_cast<std::size_t>(Use::pause) + 1> holds_{};
  std::vector<Waiter*> waiting_;
  /// The oldest first.
  std::vector<Waiter*> parked_;
  /// The calls of `free_stopped` that have not returned.
  int hurries_ = 0;

  TimePoint last_launch_{};
  /// Launches are refused until then, so that those under way run out.
  TimePoint drain_until_{};
  Duration drain_time_{};
  /// Neither a free nor a drain starts until then, so that the launches get their turn.
  TimePoint open_until_{};
  TimePoint freeing_since_{};
  bool launch_refused_ = false;
};

}  // namespace manyworld::detail
