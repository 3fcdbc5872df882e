// Everything in one schedule. Nothing is freed before its end, so all may point at each other.
#pragma once

#include <algorithm>
#include <deque>
#include <memory_resource>

#include "node.hpp"
#include "referee.hpp"

namespace manyworld::detail::sim {

/// What a seed fixes for the whole schedule.
struct Plan {
  static constexpr Duration max_chunk_time = 10ms;
  static constexpr Duration max_hold_time = 20ms;

  explicit Plan(Random& random)
      : size(random.among({2, 2, 3, 3, 3, 3, 3, 4, 4, max_ranks})),
        tags(random.between(1, 3)),
        window(random.among<std::size_t>({1024, 2048, 8192})),
        timeout(random.among<Duration>({100ms, 200ms, 400ms})),
        transfer_timeout(timeout * random.between(1, 4) / 2),
        fetches_ahead(random.one_in(3)),
        stalls(random.one_in(4)),
        collectives(random.one_in(2)),
        eager(random.one_in(2)),
        hasty(random.one_in(3)) {}

  int size;
  int tags;
  std::size_t window;
  /// That of most members.
  Duration timeout;
  Duration transfer_timeout;
  /// The programs use an inbox.
  bool fetches_ahead;
  /// Some transfers stall while heartbeats go on.
  bool stalls;
  /// The programs call collectives among the faults, and not only afterwards.
  bool collectives;
  /// They answer a failed collective at once, while its news is still spreading.
  bool eager;
  /// Their calls time out within a round trip or so, so that giving up crosses the answer.
  bool hasty;
};

struct Scene {
  Scene(std::uint64_t seed, Coverage& coverage, std::string* trace)
      : stage(seed, coverage, trace), plan(stage.random), network(stage), referee(*this) {}

  /// Null if nobody has that port.
  Node* listener_on(int port) {
    const auto found = std::ranges::find_if(
        nodes, [&](const Node* node) { return !node->ended && node->port() == port; });
    return found != nodes.end() ? *found : nullptr;
  }

  /// Empties `writer` into memory that lasts.
  ConstBytes take_written() {
    const Bytes copy(static_cast<std::byte*>(encodings.allocate(writer.size(), 1)), writer.size());
    std::ranges::copy(writer.bytes(), copy.begin());
    writer.clear();
    return copy;
  }

  Stage stage;
  const Plan plan;
  Network network;
  Referee referee;
  bool faults_are_over = false;

  std::vector<Node*> nodes;
  std::deque<Session> sessions;
  std::deque<Letter> letters;
  std::deque<Request> requests;
  std::deque<Call> calls;
  ByteWriter writer;
  std::pmr::monotonic_buffer_resource encodings;
};

}  // namespace manyworld::detail::sim
