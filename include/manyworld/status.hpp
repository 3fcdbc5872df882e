// Snapshots of a manager's worlds, peers, routes, queues and counters.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "manyworld/backend.hpp"
#include "manyworld/error.hpp"

namespace manyworld {

/// Payload bytes, without headers.
struct RouteBytes {
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
};

/// Totals over all sessions with one rank.
struct Counters {
  std::uint64_t messages_sent = 0;
  std::uint64_t messages_received = 0;
  std::uint64_t sessions = 0;
  /// Sessions that ended without a goodbye.
  std::uint64_t losses = 0;
  /// Only routes that have carried something appear.
  std::map<Route, RouteBytes> bytes{};
  /// Sends that were beyond a limit on messages, this member's or the other's.
  std::uint64_t sends_refused = 0;
  /// Sends that failed although nobody waited for them: their Works were dropped or detached.
  std::uint64_t sends_lost = 0;
};

/// How many durations fell into each of a fixed set of ranges.
struct Histogram {
  /// The buckets' inclusive upper bounds.
  static constexpr std::array<std::uint32_t, 16> bounds_us{
      1,      3,      10,      30,      100,       300,       1'000,      3'000,
      10'000, 30'000, 100'000, 300'000, 1'000'000, 3'000'000, 10'000'000, 30'000'000};

  /// Not cumulative. The last bucket holds what is above every bound.
  std::array<std::uint64_t, bounds_us.size() + 1> buckets{};
  Duration sum{};

  friend bool operator==(const Histogram&, const Histogram&) = default;
};

/// Over all sessions with one rank. Only what succeeded is timed.
struct Latencies {
  /// Reading the clock would slow small messages down, so only one in this many is timed.
  static constexpr unsigned sampling = 64;

  /// From the call until the link has the message, for sends up to `inline_limit`. Sampled.
  Histogram small_send{};
  /// From the call until the receiver has the message, for every other send.
  Histogram large_send{};
  /// From the arrival of a message's header until a receive has the message. Sampled.
  Histogram delivery{};
  /// From the loss of a session until the next one starts.
  Histogram recovery{};
};

struct PeerStatus {
  int rank = -1;
  bool connected = false;
  /// Why the rank is not connected; empty if it is.
  std::string reason{};
  /// The next six fields describe the current session, or else the last one.
  std::uint64_t incarnation = 0;
  int pid = 0;
  std::string address{};
  /// What carries headers and small payloads: `shm` or `tcp`.
  Route link = Route::tcp;
  /// What carries large payloads.
  Route route = Route::tcp;
  /// Why those routes, and in particular why not shared memory.
  std::string route_reason{};
  std::size_t pending_sends = 0;
  std::size_t pending_receives = 0;
  /// Messages and offers that no receive has matched, and the memory that they hold here.
  std::size_t queued_messages = 0;
  std::size_t queued_bytes = 0;
  Counters counters{};
  /// What carries GPU tensors; unset if they are staged through host memory and take `route`.
  /// Under `auto` they are also staged while it is `nccl` and `channels_connected` is false.
  std::optional<Route> gpu_route{};
  std::string gpu_route_reason{};
  /// Whether the channels among `route` and `gpu_route` have been connected, if there are any.
  bool channels_connected = false;
  Latencies latencies{};
  /// Whether the kernel reports this peer's death at once, before it closes the peer's sockets.
  bool death_watched = false;
  /// Whether what `link`, `route` and `gpu_route` carry is encrypted.
  bool link_encrypted = false;
  bool route_encrypted = false;
  bool gpu_route_encrypted = false;
};

/// One complete roster of a world. Compare epochs only for equality.
struct Epoch {
  std::uint64_t host = 0;
  std::uint64_t counter = 0;

  friend bool operator==(const Epoch&, const Epoch&) = default;
};

struct WorldStatus {
  std::string name{};
  int rank = 0;
  int size = 0;
  std::string address{};
  Backend backend = Backend::automatic;
  Duration timeout{};
  /// True while there is a session with every other rank.
  bool ready = false;
  /// Why the world is not ready; empty if it is.
  std::string reason{};
  /// Set once the world has closed, with the reason.
  std::optional<Error> closed{};
  /// Set while the last roster heard from the host is complete.
  std::optional<Epoch> epoch{};
  /// Every other rank, in order.
  std::vector<PeerStatus> peers{};
  /// Why collectives fail or wait for regroup(); empty if they work.
  std::string collectives_reason{};
};

/// What a manager holds against its `memory_limit`.
struct MemoryStatus {
  std::size_t limit_bytes = 0;
  /// Messages that no receive has asked for yet, and the room that is promised to senders.
  std::size_t prefetch_bytes = 0;
  /// Freed buffers that are kept for reuse.
  std::size_t spare_bytes = 0;
};

struct ManagerStatus {
  /// The open worlds, by name.
  std::vector<WorldStatus> worlds{};
  /// The addresses listened on.
  std::vector<std::string> listeners{};
  /// Why the process cannot do its work, such as a pool's empty stage; empty if nothing says so.
  std::string not_ready{};
  MemoryStatus memory{};
};

}  // namespace manyworld
