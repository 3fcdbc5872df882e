// Dispatcher: decides which replicas run which request. It owns no socket, thread or clock.
//
// It takes the news from callers and replicas, and passes each piece to the part that owns it:
// Fleet, Attempts, Conversations, Requests and Placement. Its own rules are those for who is to
// blame for a failure, a loss or a timeout.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "dispatch/awake_clock.hpp"
#include "dispatch/placement.hpp"
#include "dispatch/totals.hpp"

namespace manyworld::serving {

class Dispatcher {
 public:
  /// A replica's final report on an attempt.
  enum class Outcome {
    passed,
    answered,
    failed,
    dropped,
    refused,  ///< The request could not be sent to it, which is no fault of the replica.
  };

  explicit Dispatcher(const DispatchSettings& settings)
      : settings_(settings),
        clock_(std::min(settings.handler_timeout, settings.idle_timeout)),
        totals_(settings.stages) {}
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;

  // Inputs. Call `take_actions` after one or more. Those about unknown requests, attempts and
  // replicas are late, and are ignored.

  /// Requests go in the order of their ids. A step's conversation must be open.
  void submit(Id request, Submission submission);
  /// Forgets the request, without a `fail`.
  void cancel(Id request) { requests_.withdraw(request); }
  /// The caller has read one more output.
  void on_read(Id request);
  void open(Id conversation, ConversationSettings settings);
  void close(Id conversation);
  /// The conversation's kept inputs are now `inputs`, of this size in all.
  void on_compacted(Id conversation, std::size_t inputs, std::size_t bytes);

  /// False if the id is taken or the stage does not exist.
  bool on_ready(Id replica, const ReplicaTraits& traits);
  void on_draining(Id replica);
  void on_lost(Id replica, const Error& cause);
  void on_linked(Id from, Id to);
  void on_unlinked(Id from, Id to, const Error& cause);
  void on_started(Id replica, Id attempt);
  /// Its handler has had these attempts for a while. With none it has another leader's, and is
  /// `excused` if that leader is still there to time it.
  void on_busy(Id replica, std::vector<Id> attempts, bool excused);
  /// How long a call of its handler took. Only one report of each call has its `batch_size`.
  void on_timing(Id replica, Duration handler_time, std::size_t batch_size, bool succeeded);
  /// Returns the generation whose next output this is, or 0.
  Id on_output(Id replica, Id attempt, std::uint64_t index, std::size_t bytes);
  /// Returns the request that this ends, and that is now forgotten, or 0. An answer is preceded by
  /// `outputs` outputs; if some are missing, the replica reports a failure next.
  Id on_report(Id replica, Id attempt, Outcome outcome, std::uint64_t outputs = 0);
  /// Final reports too: the replica is at fault, or the attempt's batch failed as a whole.
  void on_unhealthy(Id replica, Id attempt, const Error& cause);
  void on_batch_failed(Id replica, Id attempt, const Error& cause);
  /// It has given the attempt back. Beyond stage 0, send what it returned along the route that this
  /// returns, unless that is empty.
  RouteIds on_recalled(Id replica, Id attempt);
  void on_recall_refused(Id replica, Id attempt);
  /// Forgets every request, replica and action. It keeps the totals and the open conversations,
  /// whose next steps replay. Call `recount_inputs` next, for each whose inputs were kept.
  void start_over() noexcept;
  /// As `on_compacted`, with no way back. False if the conversation has no more use for them.
  bool recount_inputs(Id conversation, std::size_t inputs, std::size_t bytes) noexcept;

  /// Applies the timeouts, starts what can start, and moves all actions since the last call into
  /// `actions`, which it clears first.
  void take_actions(TimePoint now, std::vector<Action>& actions);
  /// When `take_actions` is next due without an input. It may be early.
  [[nodiscard]] TimePoint alarm() const noexcept { return alarm_; }

  /// Whether a request could be queued for each model that has a replica, or for any if none has.
  [[nodiscard]] bool has_room() const;
  /// Whether nothing is left of any request, conversation or drain.
  [[nodiscard]] bool is_empty() const noexcept;
  /// Whether a generation's outputs could be needed to resume it.
  [[nodiscard]] bool keeps_outputs(Id request);
  /// Null once it is closed and has no step left.
  [[nodiscard]] const Conversations::Entry* conversation(Id id) { return conversations_.find(id); }
  [[nodiscard]] const Conversations& conversations() const noexcept { return conversations_; }
  [[nodiscard]] const Fleet& fleet() const noexcept { return fleet_; }
  /// It changes whenever Fleet::obstacle may have.
  [[nodiscard]] std::uint64_t fleet_changes() const noexcept { return fleet_changes_; }
  [[nodiscard]] const Requests& requests() const noexcept { return requests_; }
  [[nodiscard]] Totals& totals() noexcept { return totals_; }
  [[nodiscard]] const Totals& totals() const noexcept { return totals_; }

 private:
  using Entry = Attempts::Entry;

  /// The replica has the attempt, so the earlier stages have finished it, even if their reports
  /// have not arrived.
  void reach(Entry& entry, std::size_t stage);
  /// Closes the replica's hop, after which the caller deals with the attempt's request.
  void end_hop(Entry& entry, std::size_t stage);
  void count_success(KnownReplica& replica);
  void count_failure(KnownReplica& replica);
  void allow_outputs(Entry& entry, OpenRequest& request);
  void retry(Id request, Error error);
  /// Retries or fails the attempt's request, after the loss of the replica at `stage`. If that was
  /// evicted for a timeout, `overran` has the attempts that its handler had, if they are known.
  void recover(Entry& entry, std::size_t stage, const Error& cause,
               const std::optional<std::vector<Id>>& overran = {});
  void lose(Id replica, const Error& cause, const std::optional<std::vector<Id>>& overran);
  void forget_replica(Id id);
  void review_conversations(const KnownReplica& replica);

  void expire_requests(TimePoint now);
  void expire_attempts();
  /// Whether it can be on the route of a generation that resumes.
  [[nodiscard]] bool resumes(const KnownReplica& replica,
                             const std::string& version) const noexcept;
  void expire_resumptions(TimePoint now);
  [[nodiscard]] std::optional<std::vector<Id>> running_on(Id id);
  void evict_if_overdue(Id id);
  /// Moves the generations that only their readers keep on a draining replica.
  void move_held_back(Id replica);
  void dismiss_drained();

  const DispatchSettings settings_;
  AwakeClock clock_;
  Totals totals_;
  std::vector<Action> actions_;
  Fleet fleet_{settings_.stages};
  Attempts attempts_{fleet_};
  Conversations conversations_{fleet_, actions_, settings_.idle_timeout};
  Requests requests_{settings_, fleet_, attempts_, conversations_, actions_};
  Placement placement_{settings_, fleet_, attempts_, requests_, actions_};
  std::set<Id> draining_;
  /// The generations that wait to resume, and when they next give up if their version is gone.
  std::map<Id, std::optional<TimePoint>> resuming_;
  TimePoint alarm_ = never;
  std::uint64_t fleet_changes_ = 0;
  Id roll_call_ = 0;
  bool roll_call_due_ = false;
};

}  // namespace manyworld::serving
