// SimulatedReplica: a process around the real Schedule. It speaks as Server does, and its handlers
// check the state that they are given.
#pragma once

#include <memory>

#include "replica/schedule.hpp"
#include "serving/simulation/scene.hpp"

namespace manyworld::serving::sim {

class SimulatedLeader;

class SimulatedReplica {
 public:
  /// The seed chooses how it runs its handler, and how fast. It joins at once.
  SimulatedReplica(Scene& scene, SimulatedLeader& leader, ReplicaTraits traits);

  /// From the leader, for the session `id`.
  void send(Id id, Trailer trailer, std::string text = {});
  void evict(Id id);

  void kill();
  /// If that is for longer than the watchdog's timeout, it is lost, and joins again when it wakes.
  void freeze(Duration length);
  void drain();
  void cut_a_link();
  void hang_next_call() noexcept { hangs_next_ = true; }
  /// Its handler gives `failure` for every request.
  void break_down(Progress::Kind failure, Duration length);

  [[nodiscard]] const ReplicaTraits& traits() const noexcept { return traits_; }
  [[nodiscard]] bool alive() const noexcept { return alive_; }
  [[nodiscard]] bool serves() const noexcept { return alive_ && !draining_; }
  /// Whether the leader may rightly think that it is stuck.
  [[nodiscard]] bool has_hung() const noexcept { return scene_.now() < stuck_until_ + 400ms; }
  void require_empty() const;

  /// Runs when it dies, unless it was draining.
  std::function<void()> on_death;

 private:
  struct Link {
    SimulatedReplica* from = nullptr;
    Id to = 0;
    Wire wire{};
    bool up = true;
    /// What was on it when it broke does not arrive.
    bool loses = false;
  };
  using LinkPtr = std::shared_ptr<Link>;

  // In replica.cpp: its sessions and links, and the orders that it gets.
  /// Runs `event` once this process runs, and then whatever turn is due.
  void happen(const std::function<void()>& event);
  void in(Duration delay, std::function<void()> event);
  void join();
  /// What the others see when it goes.
  void disconnect();
  void forget_leader();
  void rejoin();
  void tell(Trailer trailer, std::string text = {});
  void obey(const Trailer& trailer, const std::string& text);
  void enqueue(const Trailer& trailer, const std::string& text);
  void drop(Id attempt);
  void recall(Id attempt);
  void dial(Id successor);
  void cut(const LinkPtr& link);
  void notice_cut(const LinkPtr& link);
  void pass_on(const Job& job, const std::string& text, const CallTiming& timing);

  // In handlers.cpp: its turns.
  void take_turns();
  void run_turn();
  void begin(const JobPtr& job, const Request& request);
  /// Returns how long the call takes.
  Duration call(const std::vector<JobPtr>& jobs);
  void finish_turn(const std::vector<JobPtr>& jobs, Duration took);
  void continue_call(const JobPtr& job);
  Progress progress_of(const JobPtr& job);
  void report(const JobPtr& job, const Progress& progress, std::size_t batch_size);
  void send_busy_notices();
  [[nodiscard]] RequestRecord& record_of(const Job& job) const;
  [[nodiscard]] bool is_harmed(const Job& job, RequestRecord::Nature nature) const;

  Scene& scene_;
  SimulatedLeader& leader_;
  ReplicaTraits traits_;
  Program program_;
  Duration usual_time_;
  Schedule schedule_{1};

  /// 0 between sessions.
  Id id_ = 0;
  Wire from_leader_;
  Wire to_leader_;
  /// Null while it is being dialled.
  std::map<Id, LinkPtr> successors_;
  std::vector<LinkPtr> predecessors_;

  bool alive_ = true;
  bool draining_ = false;
  bool must_rejoin_ = false;
  bool frozen_ = false;
  std::vector<std::function<void()>> missed_;
  bool hangs_next_ = false;
  TimePoint stuck_until_{};
  Progress::Kind breakdown_ = Progress::Kind::failed;
  TimePoint broken_until_{};

  bool in_turn_ = false;
  bool notice_due_ = false;
  TimePoint batch_due_{};
  /// The inputs that each state has seen. One that a handler left half done ends with '!'.
  std::map<Id, std::string> states_;
  /// For each job that has begun: its input, or its generator's last output.
  std::map<Id, std::string> texts_;
  /// The open calls that wait for a reader.
  std::vector<JobPtr> parked_;
};

}  // namespace manyworld::serving::sim
