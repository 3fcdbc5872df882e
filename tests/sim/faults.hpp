// The faults of a schedule, and the supervisor that starts processes and joins worlds.
#pragma once

#include <memory>
#include <vector>

#include "simulation.hpp"

namespace manyworld::detail::sim {

class Faults {
 public:
  /// Each seed has only some kinds, since with all at once the gentle ones would never get far.
  Faults();

  void inject(int world);
  /// Joins each world in each rank that has no participant, in a new process if need be.
  void fill_vacancies();
  /// Wakes all and heals all. What has died or gone half open stays so, for the members to notice.
  void stop();
  void stop_restarting() noexcept { restarts_ = false; }
  /// A participant in that rank whose process is running, or null. It may have left its world.
  static Participant* running_in(int world, int rank);
  /// The longest timeout of any participant so far.
  [[nodiscard]] Duration longest_timeout() const noexcept { return longest_timeout_; }

 private:
  using Fault = void (Faults::*)(Participant&);

  void join(Process& process, int world);
  void fill_vacancies_in(int rank);
  void restart_later(int rank);

  void crash(Participant& victim);
  void cut_power(Participant& victim);
  void leave(Participant& victim);
  void pause(Participant& victim);
  void pause_all(Participant& victim);
  void partition(Participant& victim);
  void half_open(Participant& victim);
  void reset(Participant& victim);
  void start_rival(Participant& victim);
  void evict(Participant& victim);
  void run_short(Participant& victim);
  void close_inbox(Participant& victim);

  std::vector<Fault> kinds_;
  bool mixed_timeouts_;
  bool restarts_ = true;
  Duration longest_timeout_;
  std::vector<std::shared_ptr<Participant>> participants_;
  /// By rank: the latest process that is not a rival.
  std::array<Process*, max_ranks> processes_{};
  /// By world and rank.
  std::array<std::array<std::uint64_t, max_ranks>, max_worlds> incarnations_{};
  int last_port_ = max_ranks;
};

}  // namespace manyworld::detail::sim
