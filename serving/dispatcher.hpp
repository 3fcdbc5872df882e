// Dispatcher: decides which replicas run which request. It owns no socket, thread or clock.
//
// Each attempt at a request gets its whole route at the start: one replica per stage. Each of those
// hops stays open until its replica has sent its final report on the attempt, or is lost. So the
// dispatcher always knows which requests a loss may affect, and when a draining replica may go.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "awake_clock.hpp"
#include "common.hpp"
#include "health.hpp"
#include "manyworld/error.hpp"

namespace manyworld::serving {

class Dispatcher {
 public:
  /// As in PoolOptions.
  struct Settings {
    std::size_t stages = 1;
    std::size_t max_in_flight = 1;
    std::size_t max_queued = 1;
    int max_attempts = 1;
    Duration handler_timeout = Duration::max();
  };

  struct Action {
    enum class Kind {
      run,      ///< Send `request` to `replica` as attempt `id`, with `route`.
      drop,     ///< Tell `replica` not to run attempt `id`. It answers even if there is none.
      link,     ///< Tell `replica` to connect to replica `id`.
      unlink,   ///< Tell `replica` that replica `id` is gone.
      dismiss,  ///< Let `replica` leave. It is forgotten.
      evict,    ///< Throw `replica` out, because of `error`. It is forgotten.
      fail,     ///< End `request` with `error`.
    };
    Kind kind = Kind::run;
    Id replica = 0;
    Id id = 0;
    Id request = 0;
    std::vector<Id> route{};
    Error error{};
  };

  /// A replica's final report on an attempt.
  enum class Outcome {
    passed,
    answered,
    failed,
    dropped,
    refused,  ///< The request could not be sent to it, which is no fault of the replica.
  };

  struct Replica {
    std::size_t stage = 0;
    /// Its open hops, and those among them that wait for no earlier stage.
    std::size_t load = 0;
    std::size_t holding = 0;
    /// It is running a request that may have killed another replica, and gets no other meanwhile.
    bool reserved = false;
    bool draining = false;
    /// The replicas of the next stage that it has a session with.
    std::set<Id> links{};
    /// On the AwakeClock.
    Duration progressed_at{};
    Id last_attempt = 0;
    /// The last attempt that it said it had begun.
    Id started = 0;
    std::uint64_t served = 0;
    std::uint64_t failed = 0;
    Health health{};
    /// The last roll call that it has answered. One that began before it joined counts as answered.
    Id answered = 0;
  };

  explicit Dispatcher(const Settings& settings)
      : settings_(settings), stages_(settings.stages), clock_(settings.handler_timeout) {}

  // Inputs. Call `take_actions` after one or more. Those about unknown requests, attempts and
  // replicas are late, and are ignored.

  /// Requests go in the order of their ids. Each handler gets `timeout` for this one, if that is
  /// longer than `handler_timeout`.
  void submit(Id request, TimePoint deadline, bool retry, Duration timeout = {});
  /// Forgets the request, without a `fail`.
  void cancel(Id request);
  /// False if the id is taken or the stage does not exist.
  bool on_ready(Id replica, std::size_t stage);
  void on_draining(Id replica);
  void on_lost(Id replica, const Error& cause);
  void on_linked(Id from, Id to);
  void on_unlinked(Id from, Id to, const Error& cause);
  void on_started(Id replica, Id attempt);
  /// Returns the request that this ends, and that is now forgotten, or 0.
  Id on_report(Id replica, Id attempt, Outcome outcome);
  /// Forgets every request, replica and action, and keeps the totals.
  void clear() noexcept;

  /// Applies the timeouts, starts what can start, and moves all actions since the last call into
  /// `actions`, which it clears first.
  void take_actions(TimePoint now, std::vector<Action>& actions);
  /// When `take_actions` is next due without an input. It may be early.
  [[nodiscard]] TimePoint alarm() const noexcept { return alarm_; }

  [[nodiscard]] bool has_room() const noexcept { return queue_.size() < settings_.max_queued; }
  /// Why no request could be served even if the replicas were idle; empty if one could.
  [[nodiscard]] std::string obstacle() const;
  [[nodiscard]] const std::map<Id, Replica>& replicas() const noexcept { return replicas_; }
  /// Whether it is broken, and gets only probes while others do its work.
  [[nodiscard]] bool is_out(const Replica& replica) const;
  [[nodiscard]] std::size_t queued() const noexcept { return queue_.size(); }
  [[nodiscard]] std::size_t in_flight() const noexcept { return requests_.size() - queued(); }
  [[nodiscard]] std::uint64_t retries() const noexcept { return retries_; }
  [[nodiscard]] std::uint64_t replicas_lost() const noexcept { return replicas_lost_; }
  [[nodiscard]] std::uint64_t handler_failures() const noexcept { return handler_failures_; }
  /// How often a handler has finished, well or badly.
  [[nodiscard]] std::uint64_t hops_finished() const noexcept;

 private:
  /// A bit for each stage.
  using Stages = std::uint64_t;

  struct Stage {
    std::set<Id> replicas{};
    std::uint64_t served = 0;
  };

  struct Request {
    TimePoint deadline = never;
    bool retry = true;
    Duration handler_timeout{};
    /// 0 while it is queued.
    Id attempt = 0;
    int losses = 0;
    /// The stages at which a replica died while it had this request. There it must now run alone.
    Stages suspect = 0;
    /// Set if its next attempt may be its last. That goes only to replicas that have answered this
    /// roll call, and so are known to be alive.
    Id roll_call = 0;
    /// A broken replica has failed it as a probe, so it is not used as one again.
    bool was_probe = false;
  };

  struct Attempt {
    /// 0 once nobody wants its result.
    Id request = 0;
    std::vector<Id> route{};
    Duration handler_timeout{};
    Stages open = 0;

    [[nodiscard]] bool is_open(std::size_t stage) const noexcept;
    /// Whether the replica has yet to finish it, or what it sent on may not have arrived.
    [[nodiscard]] bool depends_on(Id replica, std::size_t stage) const noexcept;
  };

  template <class Usable>
  [[nodiscard]] std::vector<Id> find_route(const Usable& usable) const;
  /// Whether a replica that is not failing can do the stage's work.
  [[nodiscard]] bool has_sound_replica(std::size_t stage) const;
  void call_roll();
  void start_queued(TimePoint now);
  void start(Id request, std::vector<Id> route);
  void count_success(Id replica);
  void count_failure(Id replica);
  void close_hop(Attempt& attempt, std::size_t stage);
  /// Returns the request that wanted it.
  Id abandon(Id id, Attempt& attempt);
  /// Retries or fails the attempt's request, after the loss of the replica at `stage`. If that was
  /// evicted for a timeout, `culprit` is the attempt that overran. If it is 0, any attempt there
  /// may have caused the loss.
  void recover(Id id, Attempt& attempt, std::size_t stage, const Error& cause, Id culprit = 0);
  void requeue(Id request);
  void lose(Id replica, const Error& cause, Id culprit);
  void fail(Id request, Error error);
  void forget_request(Id request);
  void forget_replica(Id id);
  void expire_requests(TimePoint now);
  /// The attempt that its handler is busy with, or 0 if that is not known.
  [[nodiscard]] Id running_on(Id id) const;
  void evict_if_overdue(Id id);
  void dismiss_drained();

  Settings settings_;
  std::map<Id, Replica> replicas_;
  std::vector<Stage> stages_;
  AwakeClock clock_;
  std::unordered_map<Id, Request> requests_;
  std::set<Id> queue_;
  std::set<std::pair<TimePoint, Id>> deadlines_;
  std::map<Id, Attempt> attempts_;
  /// The replicas whose handler timeout starts anew at the next `take_actions`.
  std::vector<Id> progressed_;
  std::set<Id> draining_;
  std::set<Id> failing_;
  std::vector<Action> actions_;
  TimePoint alarm_ = never;
  Id last_attempt_ = 0;
  Id roll_call_ = 0;
  bool roll_call_due_ = false;
  std::uint64_t retries_ = 0;
  std::uint64_t replicas_lost_ = 0;
  std::uint64_t handler_failures_ = 0;
};

}  // namespace manyworld::serving
