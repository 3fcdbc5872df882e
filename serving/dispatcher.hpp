// Dispatcher: decides which replicas run which request. It owns no socket, thread or clock.
//
// Each attempt at a request gets its whole route at the start: one replica per stage. Each of those
// hops stays open until its replica has had its last word on the attempt, or is lost. So the
// dispatcher always knows what a loss may have swallowed, and when a draining replica may go.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "common.hpp"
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

  /// A replica's last word on an attempt.
  enum class Outcome { passed, answered, dropped };

  struct Replica {
    std::size_t stage = 0;
    /// Its open hops, and those among them that wait for no earlier stage.
    std::size_t load = 0;
    std::size_t holding = 0;
    /// It is kept for one suspect.
    bool reserved = false;
    bool draining = false;
    /// The replicas of the next stage that it has a session with.
    std::set<Id> links{};
    TimePoint progressed_at{};
    Id last_attempt = 0;
    std::uint64_t served = 0;
    /// The last roll call that it has answered, or that came before it did.
    Id answered = 0;
  };

  explicit Dispatcher(const Settings& settings) : settings_(settings), stages_(settings.stages) {}

  // Inputs. Call `settle` after one or more. Those about unknown requests, attempts and replicas
  // are late, and are ignored.

  /// Requests go in the order of their ids.
  void submit(Id request, TimePoint deadline, bool retry);
  /// Forgets the request, without a `fail`.
  void cancel(Id request);
  /// False if the id is taken or the stage does not exist.
  bool on_ready(Id replica, std::size_t stage);
  void on_draining(Id replica);
  void on_lost(Id replica, const Error& cause);
  void on_linked(Id from, Id to);
  void on_unlinked(Id from, Id to, const Error& cause);
  /// Returns the request that is now answered and forgotten, or 0.
  Id on_report(Id replica, Id attempt, Outcome outcome);

  /// Applies the timeouts, starts what can start, and moves all actions since the last call into
  /// `actions`, which it clears first.
  void settle(TimePoint now, std::vector<Action>& actions);
  /// When `settle` is next due without an input. It may be early.
  [[nodiscard]] TimePoint alarm() const noexcept { return alarm_; }

  [[nodiscard]] bool has_room() const noexcept { return queue_.size() < settings_.max_queued; }
  /// Why no request could be served even if the replicas were idle; empty if one could.
  [[nodiscard]] std::string obstacle() const;
  [[nodiscard]] const std::map<Id, Replica>& replicas() const noexcept { return replicas_; }
  [[nodiscard]] std::size_t queued() const noexcept { return queue_.size(); }
  [[nodiscard]] std::size_t in_flight() const noexcept { return requests_.size() - queued(); }
  [[nodiscard]] std::uint64_t retries() const noexcept { return retries_; }
  [[nodiscard]] std::uint64_t replicas_lost() const noexcept { return replicas_lost_; }

 private:
  /// A bit for each stage.
  using Stages = std::uint64_t;

  struct Request {
    TimePoint deadline = never;
    bool retry = true;
    /// 0 while it is queued.
    Id attempt = 0;
    int losses = 0;
    /// Where it met them, and so must now run alone.
    Stages suspect = 0;
    /// Its next attempt may be its last, and goes only to replicas that have answered this.
    Id roll_call = 0;
  };

  struct Attempt {
    /// 0 once nobody wants its result.
    Id request = 0;
    std::vector<Id> route{};
    Stages open = 0;

    [[nodiscard]] bool is_open(std::size_t stage) const noexcept;
    /// Whether the replica has yet to finish it, or what it sent on may not have arrived.
    [[nodiscard]] bool depends_on(Id replica, std::size_t stage) const noexcept;
  };

  template <class Usable>
  [[nodiscard]] std::vector<Id> find_route(const Usable& usable) const;
  void call_roll();
  void start_queued();
  void close_hop(Attempt& attempt, std::size_t stage);
  /// Returns the request that wanted it.
  Id abandon(Id id, Attempt& attempt);
  /// Retries or fails the attempt's request. The replica at `stage` may have died of it.
  void recover(Id id, Attempt& attempt, std::size_t stage, const Error& cause);
  void fail(Id request, Error error);
  void forget_request(Id request);
  void forget_replica(Id id);
  void expire(TimePoint now);
  void dismiss_drained();

  Settings settings_;
  std::map<Id, Replica> replicas_;
  std::vector<std::set<Id>> stages_;
  std::unordered_map<Id, Request> requests_;
  std::set<Id> queue_;
  std::set<std::pair<TimePoint, Id>> deadlines_;
  std::map<Id, Attempt> attempts_;
  /// The replicas whose handler timeout starts anew at the next `settle`.
  std::vector<Id> progressed_;
  std::set<Id> draining_;
  std::vector<Action> actions_;
  TimePoint alarm_ = never;
  Id last_attempt_ = 0;
  Id roll_call_ = 0;
  bool roll_call_due_ = false;
  std::uint64_t retries_ = 0;
  std::uint64_t replicas_lost_ = 0;
};

}  // namespace manyworld::serving
