// Group: another library's collectives, over all the ranks of one epoch.
//
// A module uses only headers, and links nothing of the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "link/wire.hpp"
#include "manyworld/collective.hpp"

namespace manyworld::detail {

/// The numbers are on the wire.
enum class CollectiveKind : std::uint8_t {
  barrier,
  broadcast,
  reduce,
  all_reduce,
  gather,
  all_gather,
  scatter,
  reduce_scatter,
  all_to_all,
};

/// One operator on one dtype, in host memory that need not be aligned.
struct Reducer {
  /// `out[i] = inputs[0][i] op inputs[1][i] op ...`, and for `average` that over `divisor`. `out`
  /// may be one of the inputs.
  void (*combine)(std::byte* out, std::span<const std::byte* const> inputs, std::size_t count,
                  int divisor) = nullptr;
  std::size_t element_bytes = 0;
};

/// This rank's part of a collective that all ranks have entered with the same signature. The
/// memory is contiguous and all on one side. Pieces can be empty, and an input can be the same
/// memory as an output.
///
///     kind            inputs                 outputs
///     barrier         none                   none
///     broadcast       1 at the root          1 at the others
///     reduce          1                      1 at the root, which is its input
///     all_reduce      1                      1, which is the input
///     gather          1                      one per rank at the root
///     all_gather      1                      one per rank
///     scatter         one per rank at root   1
///     reduce_scatter  one per rank           1
///     all_to_all      one per rank           one per rank; here alone their sizes can differ
///
/// Only `outputs` may be written. An input is an output only where the table says so, or where
/// both are this rank's own piece, as in an all_gather whose input is `outputs[rank]`.
struct GroupCall {
  CollectiveKind kind = CollectiveKind::barrier;
  DType dtype{};
  ReduceOp op = ReduceOp::sum;
  int root = 0;
  /// Set for the three kinds that reduce.
  Reducer reducer{};
  std::vector<Bytes> inputs{};
  std::vector<Bytes> outputs{};
};

/// It lives for one epoch. Every rank runs the same calls in the same order, one at a time. A call
/// counts only once every rank has said over its link that `run` returned, so a group need not
/// guard against stale bytes from an aborted peer, and no rank drops its group while another is
/// still in a call that has succeeded.
///
/// Its maker does not block. It is destroyed on a worker, after `abort` and after the last `run`;
/// its destructor may block, and returns its resources.
class Group {
 public:
  virtual ~Group() = default;

  /// Blocks a worker, which is not always the same one. The first call connects. It throws if it
  /// fails or is aborted, and is then never called again. Either way it has let go of the memory.
  virtual void run(const GroupCall& call) = 0;

  // These come from any thread, under a lock: they may not block or call `send_control`.

  /// False if the control message breaks the protocol. Control messages can come before this rank's
  /// first `run`.
  virtual bool on_control(int rank, ByteReader& control) = 0;
  /// Makes `run` throw soon, and for good.
  virtual void abort() = 0;
  /// How long this `run` has waited for a paused GPU, on any rank, since it was last asked.
  virtual Duration take_paused_time() { return {}; }
  /// Whether it was `on_trial` and could not connect. All ranks come to the same answer, and none
  /// has touched the call's memory.
  virtual bool failed_its_trial() { return false; }
};

struct GroupSetup {
  using Sender = std::function<void(int rank, ConstBytes control)>;

  [[nodiscard]] bool is_peer(int other) const noexcept {
    return other >= 0 && other < size && other != rank;
  }

  int rank = 0;
  int size = 0;
  /// Sends bytes over the link to that rank's `Group::on_control`. Not under the group's own locks.
  Sender send_control;
  /// For each other rank, the IP address at which it reaches this member.
  std::vector<std::string> local_hosts;
  /// The limit on connecting.
  Duration timeout{};
  /// The call takes another route if this group cannot connect.
  bool on_trial = false;
  /// Runs a job that may block, with SIGPIPE blocked.
  std::function<void(std::function<void()>)> run_on_worker;
};

}  // namespace manyworld::detail
