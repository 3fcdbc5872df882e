// Pool: the leader's side of serving, with its conversations and generations.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "manyworld/manager.hpp"
#include "manyworld/serving/request.hpp"
#include "manyworld/serving/status.hpp"

namespace manyworld {

namespace serving {
class HttpEndpoint;
class Leader;
class OutputQueue;
}  // namespace serving

struct PoolOptions {
  /// Where replicas dial. With port 0, read the port from Pool::address().
  std::string address{};
  /// 1 to 64. A request passes through one replica of each stage, in order.
  int stages = 1;
  /// The requests that a replica holds at once: one runs while the others travel or wait. A replica
  /// that runs several at once holds twice as many as it can run, if that is more.
  std::size_t max_in_flight = 4;
  /// The requests for one model that may wait here. One more fails with `queue_full`. The models
  /// that have no replica share one such limit.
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
  /// After this long with no step, replicas free a conversation's state, and its next step replays
  /// it. A generation that its reader holds back for this long fails with `timeout`.
  Duration idle_timeout = std::chrono::minutes(10);
  /// The generations that may be unfinished at once. One more fails with `queue_full`.
  std::size_t max_generations = 16384;
  /// Where to serve /metrics, /readyz and /livez, as `host:port`. Empty means no port is opened.
  std::string http{};
};

struct RequestOptions {
  /// Ends the request with `timeout` after this long, wherever it is. Unset means no limit.
  /// If it is longer than `handler_timeout`, the handlers get this long for the request.
  std::optional<Duration> timeout{};
  /// False makes a loss end the request with `peer_lost`, so that no handler runs twice for it.
  bool retry = true;
  /// GPU tensors are read once the work that is now in this stream has finished.
  Stream stream{};
  /// True makes `Pool::submit` neither copy the tensors nor wait for `stream`. Until the request
  /// has ended, the tensors must then stay alive and unchanged, and the stream must exist. Steps
  /// and generations refuse it.
  bool borrow = false;
  /// JSON text for Request::params. Anything else is `invalid_argument`. Empty means `{}`.
  std::string params{};
  /// Only replicas with this ReplicaOptions::model get it. A step has its conversation's model.
  std::string model{};
};

struct GenerationLimits {
  /// The unread outputs at which the generator is held back: 1 to 4,096.
  std::size_t max_unread = 16;
  /// The size of the outputs that are kept for Request::delivered. Beyond it a loss is `peer_lost`.
  /// Each output and each tensor counts 256 bytes more than its data.
  std::size_t max_delivered_bytes = std::size_t{8} << 20U;
};

/// The outputs of one `generate`, each once and in order. Dropping it cancels the generation.
class Generation {
 public:
  Generation(Generation&& other) noexcept = default;
  Generation& operator=(Generation other) noexcept;
  ~Generation();

  /// Blocks for the next output. It is empty after the last. An error comes after all the outputs
  /// that preceded it, and again in every later call.
  Result<std::optional<Message>> next();
  /// The same, but it is itself empty where `next` would block.
  std::optional<Result<std::optional<Message>>> try_next();
  /// Ends when `next` would not block. Cancelling or dropping this Work changes nothing else.
  Work<void> wait_next();
  /// Closes the generator, and drops the unread outputs. `next` then fails with `cancelled`.
  void cancel() noexcept;

 private:
  friend class Pool;
  Generation(std::shared_ptr<serving::Leader> leader, std::shared_ptr<serving::OutputQueue> outputs)
      : leader_(std::move(leader)), outputs_(std::move(outputs)) {}

  std::shared_ptr<serving::Leader> leader_;
  std::shared_ptr<serving::OutputQueue> outputs_;
};

struct ConversationOptions {
  std::string model{};
  /// False keeps no inputs, so that a loss or a failed step ends it with `conversation_lost`.
  bool replay = true;
  /// The size of the inputs that are kept. Beyond it the conversation goes on as with `replay` off.
  /// Each input and each tensor counts 256 bytes more than its data.
  std::size_t max_replay_bytes = std::size_t{64} << 20U;
  /// Merges the inputs into one that builds the same state, such as a thousand tokens into one
  /// prompt. It runs on a worker before a replay. Its result has the last input's `params`, and
  /// replaces the inputs, so it is the first input of the next call. If this throws, or a
  /// handler fails on its result, the error is logged and the inputs are replayed one by one.
  std::function<Message(std::vector<Request>)> compact{};
};

/// Steps that meet the same replicas, and their Request::state. After a loss, the steps that
/// succeeded are replayed from empty state, so the state must depend on their inputs alone.
/// Every call is thread-safe.
class Conversation {
 public:
  Conversation(Conversation&& other) noexcept = default;
  Conversation& operator=(Conversation other) noexcept;
  /// Calls `close()`.
  ~Conversation();

  /// As Pool::submit. Steps run one at a time and in order. One that fails, is cancelled or times
  /// out leaves no trace in the state, and those that are queued behind it fail with `cancelled`.
  Work<Message> submit(Message step, const RequestOptions& options = RequestOptions());
  /// Refuses further steps with `closed`, and frees the state once those submitted have ended.
  void close() noexcept;

 private:
  friend class Pool;
  Conversation(std::shared_ptr<serving::Leader> leader, std::uint64_t id)
      : leader_(std::move(leader)), id_(id) {}

  std::shared_ptr<serving::Leader> leader_;
  std::uint64_t id_;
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

  /// As `submit`, for a last stage that yields outputs. A loss before the first output is retried.
  /// After it, a `resumable` replica of the same version continues, or else it is `peer_lost`.
  Generation generate(Message request, const RequestOptions& options = RequestOptions(),
                      const GenerationLimits& limits = {});

  /// Throws Exception for invalid options, with `closed` if the pool drains or is closed, and with
  /// `resource_exhausted` if memory runs out.
  Conversation conversation(ConversationOptions options = ConversationOptions());

  /// Ends when replicas of all stages of some model are connected in a row. `submit` need not wait
  /// for it.
  Work<void> wait_ready(const WaitOptions& options = {});
  /// The same for one model.
  Work<void> wait_ready(std::string_view model, const WaitOptions& options);
  /// Ends when the queue is not full.
  Work<void> wait_for_room(const WaitOptions& options = {});

  /// From now on the pool is not ready, and refuses new requests, generations and conversations
  /// with `closed`. Open conversations go on. The Work ends when no request is left, and each
  /// conversation has closed or has had no step for `transfer_timeout`. A timeout cuts nothing off.
  Work<void> drain(const WaitOptions& options = {});

  [[nodiscard]] PoolStatus status() const;
  /// The status in Prometheus's text format.
  [[nodiscard]] std::string metrics() const;
  [[nodiscard]] const std::string& address() const noexcept;
  /// PoolOptions::http, with the real port if port 0 was asked for.
  [[nodiscard]] std::string http_address() const;
  /// The pool's own manager, for its status and metrics. Further worlds may use its default inbox.
  [[nodiscard]] WorldManager& manager() const noexcept;

  /// Refuses new requests, fails generations and the requests that have been waited for or have a
  /// callback with `closed`, finishes the others, and frees the port. The replicas wait for the
  /// next leader.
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
  std::shared_ptr<serving::HttpEndpoint> http_;
};

}  // namespace manyworld
