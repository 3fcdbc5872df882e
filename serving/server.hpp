// Server: what a Replica is. It runs what the leader or the previous stage sends, and passes it on.
//
// All that it knows belongs to one session with the leader, and is forgotten with that session.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "manyworld/copier.hpp"
#include "manyworld/serving.hpp"
#include "trailer.hpp"

namespace manyworld::serving {

class Server : public std::enable_shared_from_this<Server> {
 public:
  /// The options must have been checked.
  explicit Server(ReplicaOptions options);
  void start();

  Result<bool> run_for(const Handler& handler, Duration timeout, const HandlerOptions& options);
  void use_stream(Stream stream) noexcept { stream_ = stream; }
  Result<void> copy_output(std::span<Tensor> tensors, Stream stream) const noexcept;
  void drain();
  void close() noexcept;

 private:
  struct QueuedAttempt {
    Trailer trailer;
    Message input;
  };

  struct Successor {
    World world;
    /// The session that the leader has been told of.
    Peer peer{};
  };

  World join(std::string name, std::string address);
  /// Joins as a new member, under a new name.
  void join_pool();
  /// Handles one message or runs one job. False if there was neither before `until`.
  bool step(const Handler& handler, const HandlerOptions& options, TimePoint until);
  /// Joins again after an eviction, unless the program ends the replica or `until` comes first.
  void rejoin_after_eviction(const Error& eviction, TimePoint until);

  // On a worker, so that the leader hears of a lost link even while the handler runs.
  void on_event(const Event& event);
  void on_evicted(const Error& error);
  void link(const Event& joined);
  void unlink(const Peer& lost, const Error& error);

  void receive(const Error& error);
  void receive(Message& message);
  void on_welcome(const Message& welcome, std::uint64_t stages);
  void forget_leader();
  void enqueue(Trailer trailer, Message input);
  void drop(Id attempt);
  void run_job(const Handler& handler, const HandlerOptions& options);
  void pass_on(Trailer trailer, Message output, const HandlerOptions& options);
  /// Tells the leader what became of an output, from any thread.
  void report_sent(const Peer& leader, const Peer& next, Id attempt, const Result<void>& result);
  Peer peer_of(Id replica);

  const ReplicaOptions options_;
  const std::size_t stage_;
  const TensorCopier copier_;
  std::optional<WorldManager> manager_;
  /// The leader may have missed a trailer for lack of memory here, so the session must be replaced.
  std::atomic<bool> must_rejoin_{false};
  std::atomic<bool> closed_{false};

  // These belong to the thread that runs it.
  World world_;
  Work<Message> next_;
  Stream stream_;
  Id id_ = 0;
  Acceptor acceptor_;
  std::deque<QueuedAttempt> jobs_;
  std::deque<Id> early_drops_;
  TimePoint next_trim_{};
  /// Set from an eviction until it has joined again.
  std::optional<Error> eviction_;
  /// It does not come back from an eviction before this.
  TimePoint earliest_rejoin_{};
  std::optional<Result<void>> outcome_;

  std::mutex mutex_;
  /// Only the running thread changes it, so that one may read it without the lock.
  Peer leader_;
  std::map<Id, Successor> successors_;
  bool draining_ = false;
  /// `on_evicted` has returned since it last joined.
  bool program_told_ = false;
  std::condition_variable changed_;
};

}  // namespace manyworld::serving
