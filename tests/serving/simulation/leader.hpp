// SimulatedLeader: binds the real Dispatcher to simulated replicas, as Leader does to real ones.
// It checks each action, and each result against the record of what happened to its request.
#pragma once

#include <optional>

#include "dispatch/dispatcher.hpp"
#include "serving/simulation/scene.hpp"
#include "trailer.hpp"

namespace manyworld::serving::sim {

class SimulatedLeader {
 public:
  /// How many times each thing has happened, to show what the seeds reach.
  using Tally = std::map<std::string, std::uint64_t>;

  /// The caller's side of a request.
  struct Caller {
    std::function<void()> on_output{};
    std::function<void()> on_end{};
  };

  SimulatedLeader(Scene& scene, Tally& tally) : scene_(scene), tally_(tally) {}

  Id next_id() noexcept { return ++last_id_; }
  void submit(Id request, RequestRecord record, Caller caller);
  void cancel(Id request);
  void read(Id request);
  Id open(const ConversationSettings& settings);
  void close(Id conversation);

  void receive(Id replica, const Trailer& trailer, const std::string& text);
  void on_lost(Id replica);

  [[nodiscard]] TimePoint alarm() const noexcept { return dispatcher_.alarm(); }
  void act();
  [[nodiscard]] bool has_requests() const noexcept { return !pending_.empty(); }
  void require_empty();

 private:
  struct Pending {
    Caller caller{};
    std::string input{};
    /// Of its last attempt.
    RouteIds route{};
    /// An earlier step failed while this one waited.
    bool behind_failure = false;
    std::vector<Message> outputs{};
    std::size_t read = 0;
    TimePoint last_read_at{};
    /// Of the replica that made its first output.
    ReplicaTraits maker{};
  };

  // In leader.cpp.
  void receive_report(Id replica, const Trailer& trailer, const std::string& text);
  void receive_output(Id replica, const Trailer& trailer, const std::string& text);
  void receive_answer(Id replica, const Trailer& trailer, const std::string& text);
  void forward_recalled(Id replica, Trailer trailer, const std::string& text);
  void perform(const Action& action);
  void run(const Action& action);
  void compact(Id conversation);
  void end(Id request, const std::optional<Error>& error);

  // In verdicts.cpp.
  void note_loss(Id replica);
  void note_route(Id request, const RouteIds& route);
  void check_answer(Id request, const std::string& text);
  [[nodiscard]] bool is_deserved(Id id, const Error& error) const;
  [[nodiscard]] bool may_not_resume(Id id) const;

  Scene& scene_;
  Tally& tally_;
  Dispatcher dispatcher_{scene_.plan.settings};
  std::vector<Action> actions_;
  Id last_id_ = 0;
  std::set<Id> sessions_;
  std::map<Id, Pending> pending_;
  std::map<Id, std::vector<std::string>> histories_;
  std::map<Id, std::vector<std::string>> unmerged_;
  /// The last route of each conversation that is open.
  std::map<Id, RouteIds> pins_;
};

/// What each input and each output counts for the limits on what is kept.
inline constexpr std::size_t message_bytes = 10;

}  // namespace manyworld::serving::sim
