// Pool and Replica: requests that outlive the processes that serve them. Link manyworld::serving.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "manyworld/manager.hpp"

namespace manyworld {

namespace serving {
class Leader;
class Server;
}  // namespace serving

struct PoolOptions {
  /// Where replicas dial. With port 0, read the port from Pool::address().
  std::string address{};
  /// 1 to 64. A request passes through one replica of each stage, in order.
  int stages = 1;
  /// The requests that a replica holds at once: one runs while the others travel or wait.
  std::size_t max_in_flight = 4;
  /// The requests that may wait here for a replica. One more fails with `queue_full`.
  std::size_t max_queued = 1024;
  /// A request that has met this many losses, the last one alone, fails with `too_many_attempts`.
  int max_attempts = 3;
  /// A replica that holds requests and finishes none for this long is evicted.
  Duration handler_timeout = std::chrono::seconds(60);
  /// For each replica's world. Its name, rank, size, address, lookup and inbox are ignored.
  WorldOptions world{};
  ManagerOptions manager{};
};

struct RequestOptions {
  /// Ends the request with `timeout` after this long, wherever it is. Unset means no limit.
  std::optional<Duration> timeout{};
  /// False makes a loss end the request with `peer_lost`, so that no handler runs twice for it.
  bool retry = true;
  /// As in SendOptions. It must exist until the request has ended.
  Stream stream{};
};

struct ReplicaStatus {
  /// The name of its world.
  std::string name{};
  int stage = 0;
  int pid = 0;
  /// The requests that it holds or that are on their way to it.
  std::size_t load = 0;
  /// The requests that it has finished.
  std::uint64_t served = 0;
  /// How many replicas of the next stage it is connected to.
  std::size_t links = 0;
  bool draining = false;
};

struct PoolStatus {
  /// By stage.
  std::vector<ReplicaStatus> replicas{};
  std::size_t queued = 0;
  std::size_t in_flight = 0;
  /// Totals since the start.
  std::uint64_t retries = 0;
  std::uint64_t replicas_lost = 0;
};

/// The leader's side of a pool of replicas, or with several stages of a pipeline. It accepts every
/// replica that dials its address. Every call is thread-safe.
class Pool {
 public:
  /// Throws Exception for invalid options or a busy port.
  explicit Pool(PoolOptions options);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  /// Calls `close()`.
  ~Pool();

  /// Ends exactly once, with what the last stage's handler returned or with an error. Until then
  /// the tensors must not change, since a loss sends them again: a handler may run twice for one
  /// request. Cancelling or dropping the Work ends the request, but not a handler that has begun.
  Work<Message> submit(Message request, const RequestOptions& options = RequestOptions());

  /// Ends when replicas of all stages are connected in a row. `submit` need not wait for it.
  Work<void> wait_ready(const WaitOptions& options = {});
  /// Ends when the queue is not full.
  Work<void> wait_for_room(const WaitOptions& options = {});

  [[nodiscard]] PoolStatus status() const;
  [[nodiscard]] const std::string& address() const noexcept;
  /// The pool's own manager, for its status and metrics. Further worlds may use its default inbox.
  [[nodiscard]] WorldManager& manager() const noexcept;

  /// Fails every request with `closed` and frees the port. The replicas wait for the next leader.
  void close() noexcept;

 private:
  std::shared_ptr<serving::Leader> leader_;
};

/// Turns a request, or the previous stage's output, into this stage's output. What it throws ends
/// the request with `handler_failed`. The tensors that it returns are sent while its next call
/// runs, so that call must not write to them.
using Handler = std::function<Message(Message)>;

struct ReplicaOptions {
  /// The pool's address.
  std::string address{};
  int stage = 0;
  /// Runs on a worker once the pool has evicted this replica. The handler may never return, so this
  /// is the place to end the process.
  std::function<void(const Error&)> on_evicted{};
  /// For all its worlds. Their name, rank, size, address, lookup and inbox are ignored.
  /// `listen_address` and `advertise_address` say where the previous stage dials this replica; by
  /// default that is a free port at the address that the leader sees it at.
  WorldOptions world{};
  ManagerOptions manager{};
};

/// One member of a pool. It may start before the leader, and outlives it. One thread at a time may
/// run it, and any thread may call `drain` and `close`, though not from a signal handler.
class Replica {
 public:
  /// Throws Exception for invalid options. It gets no requests before it runs.
  explicit Replica(ReplicaOptions options);
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  /// Calls `close()`.
  ~Replica();

  /// Calls `handler` on this thread for one request after another, until the replica has drained
  /// or is closed. It fails if it is evicted or refused, or if the pool lacks its stage.
  Result<void> run(const Handler& handler);
  /// The same, but it returns true after `timeout`, between two requests, if there is more to do.
  Result<bool> run_for(const Handler& handler, Duration timeout);

  /// Names the stream in which the handler leaves work on the GPU tensors that it returns. Call it
  /// before `run`, or from the handler.
  void use_stream(Stream stream) noexcept;

  /// Makes it take nothing new, finish what it has, and leave. It returns at once.
  void drain();
  /// Leaves now. To the pool that is a loss.
  void close() noexcept;

 private:
  std::shared_ptr<serving::Server> server_;
};

/// Runs a replica with the default options.
Result<void> serve(std::string address, const Handler& handler, int stage = 0);

}  // namespace manyworld
