// Pool and Replica: requests that outlive the processes that serve them. Link manyworld::serving.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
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
  /// A replica that holds requests and finishes none for this long is evicted, and the request that
  /// it was running fails with `timeout`. Time in which this process is paused does not count.
  Duration handler_timeout = std::chrono::seconds(60);
  /// For each replica's world. Its name, rank, size, address, lookup, inbox and advertise_address
  /// are refused, and so is network_interface unless the backend is gloo.
  WorldOptions world{};
  ManagerOptions manager{};
};

struct RequestOptions {
  /// Ends the request with `timeout` after this long, wherever it is. Unset means no limit.
  /// If it is longer than `handler_timeout`, the handlers get this long for the request.
  std::optional<Duration> timeout{};
  /// False makes a loss end the request with `peer_lost`, so that no handler runs twice for it.
  bool retry = true;
  /// GPU tensors are read once the work that is now in this stream has finished.
  Stream stream{};
  /// True makes `submit` neither copy the tensors nor wait for `stream`. Until the request has
  /// ended, the tensors must then stay alive and unchanged, and the stream must exist.
  bool borrow = false;
};

struct ReplicaStatus {
  /// ReplicaOptions::name, or else the name of its world.
  std::string name{};
  int stage = 0;
  int pid = 0;
  /// The requests that it holds or that are on their way to it.
  std::size_t load = 0;
  /// The requests that it has finished without an error.
  std::uint64_t served = 0;
  /// How many replicas of the next stage it is connected to.
  std::size_t links = 0;
  bool draining = false;
  /// The requests for which its handler threw, or returned something that could not be sent.
  std::uint64_t failed = 0;
  /// It kept failing while others succeeded, and gets only probes until one succeeds.
  bool out = false;
};

struct PoolStatus {
  /// By stage.
  std::vector<ReplicaStatus> replicas{};
  std::size_t queued = 0;
  std::size_t in_flight = 0;
  /// Totals since the start.
  std::uint64_t retries = 0;
  std::uint64_t replicas_lost = 0;
  /// ReplicaStatus::failed, over all replicas that there have been.
  std::uint64_t handler_failures = 0;
  /// The requests that failed, and whose Work was dropped or detached with the error unread.
  std::uint64_t unread_errors = 0;
};

/// The leader's side of a pool of replicas, or with several stages of a pipeline. It accepts every
/// replica that dials its address. Every call is thread-safe.
class Pool {
 public:
  /// Throws Exception for invalid options or a busy port.
  explicit Pool(PoolOptions options);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  /// Calls `close()`, and logs its error.
  ~Pool();

  /// Ends exactly once, with what the last stage's handler returned or with an error. A loss sends
  /// the request again, so a handler may run twice for it.
  ///
  /// It copies the tensors, which may be changed as soon as it returns. For GPU tensors it first
  /// waits for the stream. Cancelling the Work ends the request, but not a handler that has begun.
  /// If the Work is dropped the request goes on, and a failure is counted and logged.
  Work<Message> submit(Message request, const RequestOptions& options = RequestOptions());

  /// Ends when replicas of all stages are connected in a row. `submit` need not wait for it.
  Work<void> wait_ready(const WaitOptions& options = {});
  /// Ends when the queue is not full.
  Work<void> wait_for_room(const WaitOptions& options = {});

  [[nodiscard]] PoolStatus status() const;
  [[nodiscard]] const std::string& address() const noexcept;
  /// The pool's own manager, for its status and metrics. Further worlds may use its default inbox.
  [[nodiscard]] WorldManager& manager() const noexcept;

  /// Refuses new requests, fails those that have been waited for or have a callback with `closed`,
  /// finishes the others, and frees the port. The replicas wait for the next leader.
  ///
  /// Without a `timeout` it gives up when no handler has finished for `transfer_timeout`, or at
  /// once if the replicas have left. It fails with `timeout` if that cut off a dropped request, but
  /// has closed all the same.
  Result<void> close(std::optional<Duration> timeout = {}) noexcept;
  /// Starts to close, for a caller that must not block. The Work ends when no request is left.
  /// Call `close` after it, which says what was cut off.
  Work<void> begin_close(std::optional<Duration> timeout = {});

 private:
  std::shared_ptr<serving::Leader> leader_;
};

/// Turns a request, or the previous stage's output, into this stage's output. What it throws ends
/// the request with `handler_failed`. Its next call may overwrite the tensors that it returns.
using Handler = std::function<Message(Message)>;

struct HandlerOptions {
  /// True sends the handler's tensors without a copy, while its next call runs. Nothing may then
  /// write to a tensor that it has returned.
  bool borrow = false;
};

struct ReplicaOptions {
  /// The pool's address.
  std::string address{};
  int stage = 0;
  /// Runs on a worker once the pool has evicted this replica. The handler may never return, so this
  /// is the place to end the process. Once both have returned, the replica joins again, unless this
  /// has thrown or has called `close` or `drain`.
  std::function<void(const Error&)> on_evicted{};
  /// For all its worlds. Their name, rank, size, address, lookup and inbox are refused, and so is
  /// network_interface unless the backend is gloo.
  /// `listen_address` and `advertise_address` say where the previous stage dials this replica; by
  /// default that is a free port at the address that the leader sees it at.
  WorldOptions world{};
  ManagerOptions manager{};
  /// What the pool's status and logs call it: at most 200 bytes, which need not be unique.
  std::string name{};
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
  /// or is closed. It fails if it is refused, if the pool lacks its stage, or if it was evicted and
  /// does not come back.
  Result<void> run(const Handler& handler, const HandlerOptions& options = {});
  /// The same, but it returns true after `timeout`, between two requests, if there is more to do.
  Result<bool> run_for(const Handler& handler, Duration timeout,
                       const HandlerOptions& options = {});

  /// Names the stream in which the handler leaves work on the GPU tensors that it returns. Call it
  /// before `run`, or from the handler.
  void use_stream(Stream stream) noexcept;
  /// Replaces `tensors` by copies, from any thread. It is for a handler that runs with `borrow`,
  /// and whose output could be overwritten even before it has returned.
  Result<void> copy_output(std::span<Tensor> tensors, Stream stream = {}) const;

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
