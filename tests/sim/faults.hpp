// The faults of a schedule, and the supervisor that starts processes.
#pragma once

#include <deque>

#include "scene.hpp"

namespace manyworld::detail::sim {

class Faults {
 public:
  /// Each seed has only some kinds, since with all at once the gentle ones would never get far.
  explicit Faults(Scene& scene);

  void strike();
  /// Starts a process for each rank that has none.
  void fill_vacancies();
  /// Wakes all and heals all. What has died or gone half open stays so, for the members to notice.
  void stop();
  /// Starts no more processes.
  void retire() noexcept { retired_ = true; }
  /// A process in that rank which is neither paused nor ended, or null.
  Node* running_in(int rank);
  /// The longest timeout of any process so far.
  [[nodiscard]] Duration longest_timeout() const noexcept { return longest_timeout_; }

 private:
  using Strike = void (Faults::*)(Node&);

  void start(int rank, int machine);
  void fill_vacancy(int rank);
  /// Mostly around the timeout, where it matters which side notices first.
  Duration random_length();

  void crash(Node& node);
  void cut_power(Node& node);
  void leave(Node& node);
  void end(Node& node, Node::Exit how);
  void pause(Node& node);
  void pause_all(Node& node);
  void partition(Node& node);
  /// One of its connections, or null.
  Socket* socket_of(const Node& node);
  void half_open(Node& node);
  void reset(Node& node);
  void start_rival(Node& node);
  void evict(Node& node);

  Scene& scene_;
  Stage& stage_;
  Random& random_;
  std::vector<Strike> kinds_;
  bool mixed_timeouts_;
  bool retired_ = false;
  Duration longest_timeout_;
  std::deque<Node> nodes_;
  std::array<std::uint64_t, max_ranks> runs_{};
  int last_port_ = max_ranks;
};

}  // namespace manyworld::detail::sim
