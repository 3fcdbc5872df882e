// Leader: what a Pool is. It binds the Dispatcher to an inbox, and requests to promises.
#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>

#include "dispatcher.hpp"
#include "manyworld/promise.hpp"
#include "manyworld/serving.hpp"

namespace manyworld::serving {

class Leader : public std::enable_shared_from_this<Leader> {
 public:
  explicit Leader(PoolOptions options);
  void start();

  Work<Message> submit(Message message, const RequestOptions& options);
  /// `wait_for_room`, or else `wait_ready`.
  Work<void> watch(bool for_room, const WaitOptions& options);
  PoolStatus status();
  void close();
  [[nodiscard]] const std::string& address() const noexcept { return acceptor_.address(); }
  WorldManager& manager() noexcept { return manager_; }

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Action = Dispatcher::Action;

  /// A request's result, which its Work gets when the last holder lets go. Unfinished sends are
  /// holders, so nothing reads the tensors of a request that has ended.
  struct Answer {
    explicit Answer(PromiseOptions options) : promise(std::move(options)) {}
    ~Answer() { promise.set(result ? std::move(*result) : closed_error()); }

    Promise<Message> promise;
    std::optional<Result<Message>> result;
  };

  struct Request {
    std::shared_ptr<Answer> answer;
    /// After `answer`, so that it is released first.
    Message message;
    Stream stream;
    std::vector<Work<void>> sends{};
    /// Somebody sleeps on it or has a callback.
    bool attended = false;
  };

  struct Member {
    Peer peer;
    /// Where the previous stage dials it.
    std::string door;
  };

  struct Watch {
    Id id;
    bool for_room;
    TimePoint deadline;
    Promise<void> promise;
  };

  template <class F>
  struct Weakly {
    void operator()(auto... arguments) const {
      if (const auto self = leader.lock()) function(*self, arguments...);
    }
    std::weak_ptr<Leader> leader;
    F function;
  };
  template <class F>
  Weakly<F> weakly(F function) {
    return {weak_from_this(), std::move(function)};
  }

  /// A pending Work counts as done only in a forked child, where the mutex may be held for ever.
  [[nodiscard]] bool inherited() const noexcept { return unforked_work_.done(); }

  static Error closed_error() { return {.code = Errc::closed, .cause = "the pool is closed"}; }

  // In pool.cpp: what the program's threads and the pump do.
  void cancel(Id id);
  void attend(Id id);
  void read_for(Id id, Duration timeout);
  void pump();
  /// Handles one message, or whatever is due first.
  void read(Lock& lock, TimePoint until);
  /// Says whether the watch has ended.
  bool review(const Watch& watch, TimePoint now);
  [[nodiscard]] TimePoint alarm() const;

  // In leader.cpp: notes into the dispatcher and actions out of it, under the lock.
  void receive(const Error& error);
  void receive(Message& message);
  /// Carries out what the last input calls for, and unlocks.
  void settle(Lock& lock);
  /// These three return false if a message was refused, which is a further input.
  bool perform(const Action& action);
  bool run(const Action& action);
  bool on_sent(Id replica, Id attempt, const Result<void>& result);
  void end(Id id, Result<Message> result);
  void end_all();
  void forget(Id replica) { ids_.erase(members_.extract(replica).mapped().peer); }

  Dispatcher dispatcher_;
  WorldManager manager_;
  Inbox inbox_;
  Acceptor acceptor_;
  CallbackQueue callbacks_;
  CallbackQueue pump_thread_;
  Promise<void> unforked_;
  Work<void> unforked_work_ = unforked_.work();
  std::atomic<Id> last_id_{0};
  /// `close` has finished.
  std::atomic<bool> stopped_{false};

  std::mutex mutex_;
  bool closed_ = false;
  std::unordered_map<Id, Request> requests_;
  std::vector<Request> ended_;
  std::list<Watch> watches_;
  std::unordered_map<Id, Member> members_;
  std::unordered_map<Peer, Id> ids_;
  std::vector<Action> actions_;

  /// The reader's receive. Cancelling it wakes the reader.
  Work<Message> next_;
  bool reading_ = false;
  Id reading_for_ = 0;
  std::optional<TimePoint> blocked_until_;
  std::size_t attended_ = 0;
  bool waiter_seen_ = false;
  bool pump_asleep_ = false;
  std::condition_variable wake_pump_;
};

}  // namespace manyworld::serving
