// Requests: those that have not ended, and what happens to one when its attempt does.
//
// A request is in one of three places: in the Backlog, in an attempt, or waiting for its
// conversation, behind an earlier step or a compaction.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>

#include "dispatch/action.hpp"
#include "dispatch/attempts.hpp"
#include "dispatch/backlog.hpp"
#include "dispatch/conversations.hpp"

namespace manyworld::serving {

/// As in PoolOptions.
struct DispatchSettings {
  std::size_t stages = 1;
  std::size_t max_in_flight = 1;
  std::size_t max_queued = 1;
  int max_attempts = 1;
  Duration handler_timeout = Duration::max();
  Duration idle_timeout = Duration::max();
  std::size_t max_generations = 1;
  /// How long a generation waits for its version while there is another.
  Duration version_patience = Duration::max();
};

struct Submission {
  TimePoint deadline = never;
  bool retry = true;
  /// Each handler gets this long for it, if that is longer than `handler_timeout`.
  Duration timeout{};
  std::string model{};
  /// For a step: its conversation, and the size of its input.
  Id conversation = 0;
  std::size_t bytes = 0;
  /// Not zero for a generation. As in GenerationLimits.
  std::size_t max_unread = 0;
  std::size_t max_delivered_bytes = 0;
};

struct OpenRequest : Submission {
  Id attempt = 0;
  std::optional<Backlog::Place> place{};
  /// Whether it counts for `max_queued` while it waits. The next step of a conversation does not,
  /// so that no other caller can break the conversation off.
  bool limited = true;
  int tries = 1;
  /// These count from its last output.
  int losses = 0;
  int unhealthy_replicas = 0;
  /// The stages at which a replica died while it had this request. There it must now run alone.
  Stages suspect = 0;
  /// Set if its next attempt may be its last. That goes only to replicas that have answered this
  /// roll call, and so are known to be alive.
  Id roll_call = 0;
  /// A broken replica has failed it, so it is not used to probe one again.
  bool was_probe = false;
  /// Its batch has failed as a whole.
  bool unbatched = false;
  /// It has ended for its caller, and stays only until its attempt, a replay, has.
  bool withdrawn = false;

  /// For a generation: the outputs that have come, that have been read, and that may come.
  std::uint64_t outputs = 0;
  std::uint64_t read = 0;
  std::uint64_t allowed = 0;
  std::size_t delivered_bytes = 0;
  /// Of the replica that made the last output.
  std::string version{};
  bool resumable = false;

  [[nodiscard]] bool can_resume() const noexcept {
    return resumable && delivered_bytes <= max_delivered_bytes;
  }
};

class Requests {
 public:
  struct Counts {
    std::size_t waiting = 0;
    /// Those among `waiting` that count for `max_queued`.
    std::size_t limited = 0;
    std::size_t in_flight = 0;
  };

  Requests(const DispatchSettings& settings, Fleet& fleet, Attempts& attempts,
           Conversations& conversations, std::vector<Action>& actions) noexcept
      : settings_(settings),
        fleet_(fleet),
        attempts_(attempts),
        conversations_(conversations),
        actions_(actions) {}

  /// Queues it, or fails it if a limit is reached or its conversation is lost.
  void submit(Id id, Submission submission);
  /// Takes it from the backlog into a new attempt. Returns the next in its queue, or 0.
  Id start(Id id, RouteIds route);
  /// The last stage has answered its attempt. False if that was a replay, and the request goes on.
  bool succeed(Id id, bool replaying);
  /// Its caller no longer wants it. A replay that it has begun goes on, so that steps with a short
  /// timeout do not start that again and again.
  void withdraw(Id id);
  /// Ends it and its attempt, without an action for the leader.
  void cancel(Id id, Errc failure = Errc::cancelled);
  void fail(Id id, Error error);
  /// Calls its attempt off and queues it again. If it may not run again, it fails with `error`.
  /// Returns whether it goes on.
  bool retry(Id id, Error error);
  /// For a step whose attempt has failed. If that replayed a merged input, it is queued again to
  /// replay the inputs as they were, and this returns true.
  bool retry_unmerged(Id id);
  /// Queues it again after the first stage has given it back untouched.
  void take_back(Id id);
  /// Puts a conversation's next step where it now belongs, after a change to it or its replicas.
  void review(Id conversation);
  void clear() noexcept;

  [[nodiscard]] OpenRequest* find(Id id) noexcept;
  [[nodiscard]] OpenRequest& at(Id id) { return requests_.at(id); }
  [[nodiscard]] const Backlog& backlog() const noexcept { return backlog_; }
  /// The earliest deadline and its request.
  [[nodiscard]] std::pair<TimePoint, Id> next_deadline() const noexcept;
  /// For each model that has requests.
  [[nodiscard]] const std::map<std::string, Counts>& counts() const noexcept { return counts_; }
  [[nodiscard]] bool empty() const noexcept {
    return requests_.empty() && backlog_.empty() && deadlines_.empty() && counts_.empty() &&
           generations_ == 0;
  }
  [[nodiscard]] bool has_room(const std::string& model) const;

 private:
  [[nodiscard]] std::optional<Error> refusal(const OpenRequest& request,
                                             const Conversations::Entry* conversation) const;
  void enqueue(Id id, OpenRequest& request);
  Id dequeue(Id id, OpenRequest& request) noexcept;
  void set_attempt(OpenRequest& request, Id attempt);
  /// Tells the replicas that still have its attempt to drop it.
  void abandon(OpenRequest& request);
  [[nodiscard]] bool is_replaying(const OpenRequest& request);
  /// Fails the steps that follow this one.
  void fail_behind(Conversations::Entry& conversation, Id step);
  void forget(Id id);

  const DispatchSettings& settings_;
  Fleet& fleet_;
  Attempts& attempts_;
  Conversations& conversations_;
  std::vector<Action>& actions_;
  std::unordered_map<Id, OpenRequest> requests_;
  Backlog backlog_;
  std::set<std::pair<TimePoint, Id>> deadlines_;
  std::map<std::string, Counts> counts_;
  std::size_t generations_ = 0;
};

}  // namespace manyworld::serving
