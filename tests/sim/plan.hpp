// What a seed fixes for its whole schedule.
#pragma once

#include <array>
#include <string>

#include "payload.hpp"
#include "random.hpp"

namespace manyworld::detail::sim {

inline constexpr int max_worlds = 3;
inline constexpr int max_ranks = 5;
inline constexpr int max_tags = 3;

inline std::string world_name(int world) { return {static_cast<char>('a' + world)}; }

/// Each seed turns only some things on, since with all at once no session would get far.
struct Plan {
  explicit Plan(Random& random);

  int worlds;
  /// By world. A process has the same rank in each world that is large enough.
  std::array<int, max_worlds> sizes{};

  // The worlds' options.

  /// That of most members.
  Duration timeout;
  Duration transfer_timeout;
  std::size_t window;
  std::size_t inline_limit;
  std::size_t prefetch_limit;
  std::size_t memory_limit;
  /// Unset for the default, which no schedule reaches.
  std::optional<std::size_t> max_pending;
  bool world_allocator;

  // The machines.

  /// The links act as shared memory does, and not as TCP does.
  bool shared_memory;
  /// The TCP links lead to other machines, so large messages can be pushed.
  bool distant;
  bool short_cuts;
  bool partial_io;
  /// The bytes that a link holds before a write has to wait.
  std::size_t link_capacity;
  /// Offered payloads go through a channel.
  bool channels;
  /// Some of their transfers stall or fail.
  bool faulty_channels;
  Duration max_worker_delay;

  // The programs.

  int tags;
  /// By tag: the layout of most of its messages, so that `recv_into` often fits.
  std::array<Layout, max_tags> usual_layouts{};
  /// Some messages have another.
  bool mixed_layouts;
  /// Of every 4 receives by rank or Peer, how many are a `recv_into`.
  int receives_into;
  bool inbox;
  bool gpu_tensors;
  bool receive_allocators;
  bool timeouts;
  bool drops_sends;
  bool drops_receives;
  bool discards;
  /// They poll their receives, as a thread in `wait` does.
  bool polls;
  /// Another thread makes calls while one is copying or allocating.
  bool second_thread;
  /// Of every 8 steps that send or receive.
  int sending_steps;
  bool streams;
  /// They call collectives in the first world.
  bool collectives;
  /// They answer a failed collective at once, before every rank has heard of the failure.
  bool regroups_at_once;
  /// Their collectives time out within a round trip or so, so that giving up crosses the answer.
  bool short_collective_timeouts;

  [[nodiscard]] Layout random_layout(Random& random) const;
};

}  // namespace manyworld::detail::sim
