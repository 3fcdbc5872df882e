// Replica: the process that runs a handler for one or more pools.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "manyworld/manager.hpp"
#include "manyworld/serving/request.hpp"
#include "manyworld/serving/status.hpp"

namespace manyworld {

namespace serving {
class Executor;
class HttpEndpoint;
class OpenCall;
class Server;
}  // namespace serving

/// A handler throws this when its replica is at fault, and not the request. The request is retried
/// elsewhere, and the replica gets only probes until one succeeds.
class Unhealthy : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Turns a request into this stage's output. What it throws ends the request with
/// `handler_failed`. Its next call may overwrite the tensors that it returns.
using Handler = std::function<Message(Request)>;

/// The outputs of a last stage for Pool::generate. It is destroyed on the thread that runs the
/// replica, once it has ended, thrown or been cancelled.
class Generator {
 public:
  /// `next` returns one output for each call, and nothing after the last.
  explicit Generator(std::function<std::optional<Message>()> next) : next_(std::move(next)) {}
  /// Answers as a Handler does, at any stage.
  static Generator single(Message output) {
    Generator generator(nullptr);
    generator.single_ = std::move(output);
    return generator;
  }

 private:
  friend class serving::Executor;
  std::function<std::optional<Message>()> next_;
  Message single_;
};

/// A replica's generators take turns on its thread, one output each.
using GeneratorHandler = std::function<Generator(Request)>;

/// Returns one result for each request, in the order given. An Error fails that request alone, with
/// `handler_failed`; one with the code `unavailable` acts as Unhealthy. If the call throws or
/// returns the wrong number, each of its requests runs again in a batch of its own.
using BatchHandler = std::function<std::vector<Result<Message>>(std::vector<Request>)>;

/// The answer to one request of `Replica::run_async`, which any thread may give at any time. Copies
/// are the same call. The first of `reply`, `finish` and `fail` ends it, and dropping the last copy
/// before that fails it. Outputs are copied, once `stream` has finished, unless the run borrows.
class Call {
 public:
  void reply(Message output, Stream stream = {}) const;
  /// Sends one output of a generation, from one thread at a time. Call `wait_for_reader` before
  /// each further one: an output that the reader has no room for fails the call.
  void yield(Message output, Stream stream = {}) const;
  /// Ends a generation.
  void finish() const;
  /// As an Error of a BatchHandler.
  void fail(const Error& error) const;

  /// Ends when the reader has room for an output. It fails with `cancelled` if the call is.
  Work<void> wait_for_reader() const;
  /// Ends when Request::cancelled turns true. It fails with `closed` if the call ends first. A
  /// cancelled call keeps its place in `concurrency` until it is ended.
  Work<void> wait_cancelled() const;

 private:
  friend class serving::Server;
  explicit Call(std::shared_ptr<serving::OpenCall> call) : call_(std::move(call)) {}

  std::shared_ptr<serving::OpenCall> call_;
};

/// Hands a request to an engine, and returns without waiting. What it throws fails the call.
using AsyncHandler = std::function<void(Request, Call)>;

struct HandlerOptions {
  /// True sends the handler's tensors without a copy, while its next call runs. Nothing may then
  /// write to a tensor that it has returned.
  bool borrow = false;
};

struct BatchOptions {
  /// 1 to 4,096.
  std::size_t max_batch = 32;
  /// How long a request may wait for its batch to fill. It never waits for more than half of its
  /// `timeout`, or of `handler_timeout`.
  Duration max_wait{};
  /// As in HandlerOptions.
  bool borrow = false;
};

struct AsyncOptions {
  /// The calls that may be open at once, 1 to 4,096. Those that a reader holds back do not count.
  std::size_t concurrency = 1;
  /// As in HandlerOptions.
  bool borrow = false;
};

struct ReplicaOptions {
  /// The pool's address.
  std::string address{};
  int stage = 0;
  /// Runs on a worker once a pool has evicted this replica. The handler may never return, so this
  /// is the place to end the process. Once both have returned, the replica joins again, unless this
  /// has thrown or has called `close` or `drain`.
  std::function<void(const Error&)> on_evicted{};
  /// For all its worlds. Their name, rank, size, address, lookup and inbox are refused, and so is
  /// network_interface unless the backend is gloo.
  /// `listen_address` and `advertise_address` say where the previous stage dials this replica; by
  /// default that is a free port at the address that the leader sees it at.
  WorldOptions world{};
  ManagerOptions manager{};
  /// What the pool's status and logs call it: at most 200 bytes, which need not be unique. Empty
  /// means its host's name and its process id.
  std::string name{};
  /// The addresses of further pools. It serves all of them in turn.
  std::vector<std::string> more_addresses{};
  /// A request passes only through replicas that agree on both. At most 200 bytes each.
  std::string model{};
  std::string version{};
  /// Promises that its generators continue after Request::delivered, and do not start again.
  bool resumable = false;
  /// The conversations whose state it holds at once. Its pools get equal shares.
  std::size_t max_conversations = 16384;
  /// Where to serve /metrics, /readyz and /livez, as `host:port`. Empty means no port is opened.
  std::string http{};
  /// Makes one replica of all the ranks of this world, for tensor parallelism. Every rank runs the
  /// same handler on the same requests, and rank 0 speaks to the pools. The handler may use the
  /// world's collectives, and its messages by rank with any tag but the last 16. Request::deadline
  /// is then unset, and Request::cancelled changes only between calls. `run_async` is refused.
  World group{};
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

  /// These call `handler` on this thread until the replica has drained or is closed. They fail if
  /// it is refused, if a pool lacks its stage, or if it was evicted and does not come back.
  Result<void> run(const Handler& handler, const HandlerOptions& options = {});
  Result<void> run(const GeneratorHandler& handler, const HandlerOptions& options = {});
  /// Each call gets all the requests that wait, up to `max_batch`.
  Result<void> run_batches(const BatchHandler& handler, const BatchOptions& options = {});
  /// For an engine with a loop of its own, which works on many requests at once.
  Result<void> run_async(const AsyncHandler& handler, const AsyncOptions& options = {});

  /// The same, but they return true after `timeout`, between two calls, if there is more to do.
  /// Call the same one again to go on.
  Result<bool> run_for(const Handler& handler, Duration timeout,
                       const HandlerOptions& options = {});
  Result<bool> run_for(const GeneratorHandler& handler, Duration timeout,
                       const HandlerOptions& options = {});
  Result<bool> run_batches_for(const BatchHandler& handler, Duration timeout,
                               const BatchOptions& options = {});

  /// Names the stream in which the handler leaves work on the GPU tensors that it returns. Call it
  /// before `run`, or from the handler.
  void use_stream(Stream stream) noexcept;
  /// Replaces `tensors` by copies, from any thread. It is for a handler that runs with `borrow`,
  /// and whose output could be overwritten even before it has returned.
  Result<void> copy_output(std::span<Tensor> tensors, Stream stream = {}) const;

  [[nodiscard]] ReplicaActivity status() const;
  /// The status in Prometheus's text format.
  [[nodiscard]] std::string metrics() const;
  /// ReplicaOptions::http, with the real port if port 0 was asked for.
  [[nodiscard]] std::string http_address() const;

  /// Makes it take nothing new, finish what it has, and leave. It returns at once.
  void drain();
  /// Leaves now. To the pool that is a loss.
  void close() noexcept;

 private:
  std::shared_ptr<serving::Server> server_;
  std::shared_ptr<serving::HttpEndpoint> http_;
};

/// Runs a replica with the default options.
Result<void> serve(std::string address, const Handler& handler, int stage = 0);

}  // namespace manyworld
