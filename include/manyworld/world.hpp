// World: this process's membership of one named group of ranks.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "manyworld/collective.hpp"
#include "manyworld/message.hpp"
#include "manyworld/options.hpp"
#include "manyworld/status.hpp"
#include "manyworld/work.hpp"

namespace manyworld {

/// A cheap handle to one instance of a world, not to its name. Dropping it does not leave, and it
/// may outlive the world and the manager. Every call is thread-safe.
///
/// Operations by rank wait until that rank's first session. A loss fails those that are pending,
/// and new ones fail at once until the rank is back. If the program has not been handed the loss by
/// then, operations fail with it until the program has read that error from one of them. Whole
/// messages that the old session left come before that error. A send whose Work is dropped or
/// detached meanwhile goes to the replacement.
class MANYWORLD_API World {
 public:
  World() = default;

  // Default options use parentheses, since GCC 12 destroys braced ones twice inside a co_await.

  /// Ends when there is a session with every other rank. Until one call has succeeded it is enough
  /// that the world has ever formed. A timeout names the missing ranks and the last dial error.
  Work<void> wait_ready(const WaitOptions& options = {}) const;

  /// Ends when there is a session with `rank`, whoever else is missing.
  Work<void> wait_connected(int rank, const WaitOptions& options = {}) const;

  /// Sends zero or more tensors as one message. Per peer and tag, messages arrive in order, whole
  /// and at most once. Success means that the tensors may be changed again, not that the peer has
  /// read them. A send may wait for its receive.
  Work<void> send(const TensorList& tensors, int dst,
                  const SendOptions& options = SendOptions()) const;

  /// Receives the oldest message with the tag into new tensors.
  Work<Message> recv(int src, const RecvOptions& options = RecvOptions()) const;

  /// Receives into `buffers`, which may be strided but may not overlap. If their number, dtypes or
  /// shapes differ from the message's, it fails with `mismatch`, they are untouched and the message
  /// stays queued. After a loss in mid-transfer their contents are unspecified.
  Work<Message> recv_into(const TensorList& buffers, int src,
                          const RecvOptions& options = RecvOptions()) const;

  /// Throws away the messages with `tag` that have come from `src` and that no receive has matched.
  /// Their sends succeed. Returns how many there were.
  std::size_t discard(int src, Tag tag) const;

  // Collectives. Every rank makes the same calls in the same order, and they run in that order. A
  // tensor may be strided, and on the CPU or a GPU. Ranks must agree on the dtype, the number of
  // elements, the root and the operator, or all fail with `mismatch`. A list has one tensor per
  // rank. Dropping the Work does not stop a collective.
  //
  // A loss, a mismatch, a cancel or a timeout fails the collective for all who are still in it,
  // which leaves their outputs unspecified. Later ones fail with the same error until `regroup`. A
  // call that is refused for its arguments changes nothing.

  Work<void> barrier(const CollectiveOptions& options = CollectiveOptions()) const;
  /// Overwrites the others' `tensor` with the root's.
  Work<void> broadcast(const Tensor& tensor, int root,
                       const CollectiveOptions& options = CollectiveOptions()) const;
  /// Overwrites the root's `tensor` with the result, and leaves the others' as they are.
  Work<void> reduce(const Tensor& tensor, int root, ReduceOp op = ReduceOp::sum,
                    const CollectiveOptions& options = CollectiveOptions()) const;
  /// Overwrites every rank's `tensor` with the same bits.
  Work<void> all_reduce(const Tensor& tensor, ReduceOp op = ReduceOp::sum,
                        const CollectiveOptions& options = CollectiveOptions()) const;
  /// The root's `outputs[r]` gets rank r's `input`. The others' `outputs` are ignored.
  Work<void> gather(const Tensor& input, const TensorList& outputs, int root,
                    const CollectiveOptions& options = CollectiveOptions()) const;
  /// `outputs[r]` gets rank r's `input`.
  Work<void> all_gather(const Tensor& input, const TensorList& outputs,
                        const CollectiveOptions& options = CollectiveOptions()) const;
  /// Rank r's `output` gets the root's `inputs[r]`. The others' `inputs` are ignored.
  Work<void> scatter(const TensorList& inputs, const Tensor& output, int root,
                     const CollectiveOptions& options = CollectiveOptions()) const;
  /// Rank r's `output` gets the reduction of every rank's `inputs[r]`.
  Work<void> reduce_scatter(const TensorList& inputs, const Tensor& output,
                            ReduceOp op = ReduceOp::sum,
                            const CollectiveOptions& options = CollectiveOptions()) const;
  /// `outputs[r]` gets what rank r has in its `inputs` for this rank. Sizes may differ from pair
  /// to pair.
  Work<void> all_to_all(const TensorList& inputs, const TensorList& outputs,
                        const CollectiveOptions& options = CollectiveOptions()) const;

  /// Makes collectives work again. It is a barrier: it ends once the world is whole and every rank
  /// has called it, and waits through further losses. A new member need not call it, since its
  /// first collective counts as the call. Collectives that are made meanwhile wait behind it.
  /// It ends a pending `shrink`, and closes the world that one has made of this.
  Work<void> regroup(const WaitOptions& options = {}) const;

  /// Gives every survivor the same new world of the ranks that are left, renumbered in order. Each
  /// of them calls it. This world goes on healing, and its collectives fail until `regroup`. A rank
  /// that has restarted is no survivor until then. It closes the world that an earlier shrink gave.
  /// Dropping the Work cancels it.
  Work<World> shrink(const ShrinkOptions& options = ShrinkOptions()) const;
  /// For each rank of a world that `shrink` made, its rank in the world whose `shrink` was called.
  /// Empty for any other world.
  [[nodiscard]] std::vector<int> parent_ranks() const;

  /// The current session with `rank`, or an empty Peer if there is none.
  [[nodiscard]] Peer peer(int rank) const;

  /// Throws out a member that is alive but stuck. Here its operations fail with `peer_lost`; there
  /// the world closes with `evicted`. That run is not readmitted, but a new `join` is, once the
  /// `closed` event or `leave` has freed the name. If the rank is away, this bars its last run.
  Result<void> evict(int rank, std::string_view reason = {}) const;

  /// Fails unmatched receives and new operations with `closed`, finishes pending sends, and says
  /// goodbye. When it ends, the world's descriptors and mappings are returned and its name is free.
  /// It fails with `timeout` if something was cut off, but has left all the same. That includes
  /// sends to a peer that is lost or leaves meanwhile. Dropping or cancelling the Work does not
  /// stop it, and an error that nobody reads goes to the log.
  Work<void> leave(const LeaveOptions& options = {}) const;

  [[nodiscard]] WorldStatus status() const;
  [[nodiscard]] const std::string& name() const noexcept;
  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int size() const noexcept;
  /// The address that members dial, with the real port if rank 0 asked for port 0.
  [[nodiscard]] const std::string& address() const noexcept;

  explicit operator bool() const noexcept { return impl_ != nullptr; }
  friend bool operator==(const World&, const World&) = default;

 private:
  friend struct detail::Access;
  explicit World(std::shared_ptr<detail::WorldImpl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<detail::WorldImpl> impl_;
};

}  // namespace manyworld
