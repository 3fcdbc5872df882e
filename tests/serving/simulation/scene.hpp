// Scene: what all parts of one simulated run share: its plan, its clock, and the record of facts
// against which the results are checked.
#pragma once

#include <functional>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "dispatch/requests.hpp"
#include "sim/random.hpp"

namespace manyworld::serving::sim {

using namespace std::chrono_literals;
using detail::sim::Random;

class SimulatedReplica;

/// Ends the run unless a promise holds.
inline void require(bool holds, const char* promise) {
  if (!holds) throw std::runtime_error(promise);
}

/// What a seed has chosen. A run with none of the troubles has only drains and recalls.
struct Plan {
  explicit Plan(Random& random);

  /// Nothing but a drain or a deadly request takes a replica away.
  [[nodiscard]] bool spares_replicas() const { return !kills && !freezes && !cuts && !hangs; }

  DispatchSettings settings;
  std::vector<std::string> models;
  Duration longest_delay{};
  /// New work and faults come during this time.
  Duration length{};
  bool upgrades = false;
  /// Queues, generations and conversations have low limits.
  bool tight = false;

  bool kills = false;
  bool freezes = false;
  bool cuts = false;
  /// Handlers hang: for some requests always, and now and then for any.
  bool hangs = false;
  /// Replicas throw, or say that they are unhealthy, for a while.
  bool breakdowns = false;
  bool bad_requests = false;
  bool deadly_requests = false;
  /// Callers cancel, set deadlines, stop reading and let conversations idle out.
  bool fickle_callers = false;
};

struct RequestRecord {
  enum class Nature { sound, throws, hangs, kills };

  Submission submission{};
  /// What it does to each handler of the stage `harms`.
  Nature nature = Nature::sound;
  std::size_t harms = 0;
  /// For a generation: how many outputs it has.
  std::size_t length = 0;

  /// For each stage, how often a handler has begun it, replays aside.
  std::vector<int> runs{};
  bool threw = false;
  bool hung = false;
  bool batch_failed = false;
  int unhealthy_replicas = 0;
  /// The replicas and links that were lost from its routes.
  int losses = 0;
};

struct ConversationRecord {
  ConversationSettings settings{};
  /// The inputs of the steps that have succeeded, one after the other.
  std::string accepted{};
  /// It has had no replay to fall back on at some time.
  bool fragile = false;
  /// A replica was lost from its route, a step was cut off, or it may have idled out.
  bool disturbed = false;
};

class Scene {
 public:
  Scene(std::uint64_t seed, bool traces) : random(seed), plan(random), traces_(traces) {}

  [[nodiscard]] TimePoint now() const noexcept { return now_; }
  void at(TimePoint time, std::function<void()> event) { events_.emplace(time, std::move(event)); }
  void in(Duration delay, std::function<void()> event) { at(now_ + delay, std::move(event)); }
  [[nodiscard]] TimePoint next_event() const {
    return events_.empty() ? never : events_.begin()->first;
  }
  void run_next_event() {
    const auto event = events_.extract(events_.begin());
    now_ = event.key();
    event.mapped()();
  }
  void advance_to(TimePoint time) noexcept { now_ = std::max(now_, time); }
  Duration delay() { return random.spread(10us, plan.longest_delay); }

  template <class... Words>
  void trace(const Words&... words) const {
    if (!traces_) return;
    std::cout << (now_ - start) / 1us << " us:";
    ((std::cout << ' ' << words), ...) << '\n';
  }

  static constexpr TimePoint start{1h};

  Random random;
  const Plan plan;
  std::map<Id, RequestRecord> requests;
  std::map<Id, ConversationRecord> conversations;
  /// The process behind each id that a replica has ever had.
  std::map<Id, SimulatedReplica*> replicas;

 private:
  bool traces_;
  TimePoint now_ = start;
  std::multimap<TimePoint, std::function<void()>> events_;
};

/// One direction of a connection. It keeps its own order, but none with other wires.
class Wire {
 public:
  void send(Scene& scene, std::function<void()> arrival) {
    last_arrival_ = std::max(last_arrival_, scene.now() + scene.delay());
    scene.at(last_arrival_, std::move(arrival));
  }

 private:
  TimePoint last_arrival_{};
};

}  // namespace manyworld::serving::sim
