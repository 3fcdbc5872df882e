// Everything in one schedule. No record is freed before its end, so all may point at each other.
#pragma once

#include <algorithm>
#include <deque>

#include "counters.hpp"
#include "membership_checks.hpp"
#include "network.hpp"
#include "participant.hpp"
#include "plan.hpp"
#include "process.hpp"
#include "records.hpp"
#include "report.hpp"
#include "scheduler.hpp"

namespace manyworld::detail::sim {

class SimulatedChannel;

struct Simulation {
  explicit Simulation(std::uint64_t seed) : random(seed), plan(random), network(random) {
    current = this;
  }
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;
  ~Simulation() { current = nullptr; }

  /// Null if nobody has that port. Each world has ports of its own.
  Participant* listener_on(int world, int port) {
    const auto found = std::ranges::find_if(participants, [&](const Participant* each) {
      return each->world() == world && each->port() == port && each->listening();
    });
    return found != participants.end() ? *found : nullptr;
  }

  /// The clock, the heap and the workers have no argument to find it by. Null between schedules.
  static inline constinit Simulation* current = nullptr;

  Random random;
  const Plan plan;
  Scheduler scheduler;
  Network network;
  std::array<MembershipChecks, max_worlds> membership_checks;
  bool faults_are_over = false;
  bool all_jobs_have_run = false;

  std::deque<Process> processes;
  std::vector<Participant*> participants;
  std::deque<SessionRecord> sessions;
  std::deque<SendRecord> sends;
  std::deque<ReceiveRecord> receives;
  std::deque<StreamRecord> streams;
  std::deque<CollectiveCall> calls;
  /// Counts the posts and drops of receives.
  int receive_steps = 0;

  std::vector<std::weak_ptr<SimulatedChannel>> channels;
  /// The channels with a stalled transfer that no session has given up yet.
  int stalled_channels = 0;
};

inline Simulation& simulation() { return *Simulation::current; }
inline Random& rng() { return simulation().random; }
inline const Plan& plan() { return simulation().plan; }
inline Scheduler& scheduler() { return simulation().scheduler; }
inline TimePoint now() { return scheduler().now(); }

/// Whether any mutex is locked. A thread that is interrupted or sleeps holds none.
bool holds_a_lock();

/// How far the coarse clock can be behind.
inline constexpr Duration coarse_clock_tick = 4ms;

/// Checks the sessions and operations of `process` that have just ended, or should have.
void check_progress(Process& process);

}  // namespace manyworld::detail::sim
