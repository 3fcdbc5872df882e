// NCCL's functions, and one communicator. Whatever can fail throws Exception.
#pragma once

#include <nccl.h>

#include <atomic>
#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "channel/nccl_file.hpp"
#include "gpu/cuda/driver.hpp"
#include "gpu/gpu.hpp"
#include "gpu/gpu_gate.hpp"

namespace manyworld::detail {

struct Nccl {
  /// Loads it on first use.
  static const Nccl& get();

  std::string file = choose_nccl_file();
  SharedLibrary library{file.c_str(), "NCCL"};
  MANYWORLD_IMPORT(get_version, ncclGetVersion);
  MANYWORLD_IMPORT(get_unique_id, ncclGetUniqueId);
  MANYWORLD_IMPORT(init_rank, ncclCommInitRankConfig);
  MANYWORLD_IMPORT(async_error, ncclCommGetAsyncError);
  MANYWORLD_IMPORT(group_start, ncclGroupStart);
  MANYWORLD_IMPORT(group_end, ncclGroupEnd);
  MANYWORLD_IMPORT(send, ncclSend);
  MANYWORLD_IMPORT(recv, ncclRecv);
  MANYWORLD_IMPORT(broadcast, ncclBroadcast);
  MANYWORLD_IMPORT(reduce, ncclReduce);
  MANYWORLD_IMPORT(all_reduce, ncclAllReduce);
  MANYWORLD_IMPORT(all_gather, ncclAllGather);
  MANYWORLD_IMPORT(reduce_scatter, ncclReduceScatter);
  MANYWORLD_IMPORT(abort, ncclCommAbort);
  MANYWORLD_IMPORT(destroy, ncclCommDestroy);
  MANYWORLD_IMPORT(error_string, ncclGetErrorString);
  MANYWORLD_IMPORT(last_error, ncclGetLastError);
};

/// Makes, uses and destroys a communicator of one rank. It waits while the GPU is paused.
void try_one_rank(const Gpu& gpu);

/// Takes the id from a peer's control message. False if it is no id, or if `id` is set already.
bool read_nccl_id(std::string_view text, std::optional<ncclUniqueId>& id);

/// The calls of one NCCL group.
class NcclBatch {
 public:
  NcclBatch(ncclComm_t comm, CUstream stream) : comm_(comm), stream_(stream) {}

  /// Calls `function` with the arguments, the communicator and the stream.
  template <class Function, class... Arguments>
  void add(Function function, Arguments... arguments) noexcept {
    record(function(arguments..., comm_, stream_));
  }
  void record(ncclResult_t result) noexcept {
    if (first_failure_ == ncclSuccess && result != ncclInProgress) first_failure_ = result;
  }
  [[nodiscard]] ncclResult_t first_failure() const noexcept { return first_failure_; }

 private:
  ncclComm_t comm_;
  CUstream stream_;
  ncclResult_t first_failure_ = ncclSuccess;
};

/// One thread makes all its calls, from the constructor to the destructor. After `start` and
/// after `launch` or `exchange`, nothing else may be called, and the stream may not be used, until
/// `call_finished`.
class NcclComm {
 public:
  using Buffers = std::span<const std::span<std::byte>>;

  /// Makes all later ones use NCCL's network Socket, which is the only one that it encrypts.
  static inline std::atomic<bool> sockets_only{false};

  /// The GPU is current for as long as it lives.
  explicit NcclComm(const Gpu& gpu) : current_(gpu), gate_(GpuGate::of(gpu.device())) {}
  NcclComm(const NcclComm&) = delete;
  NcclComm& operator=(const NcclComm&) = delete;
  /// Frees it, which waits for the GPU's gate and then for all of the GPU's kernels. After `stop`
  /// it is parked first, for as long as NCCL stays busy.
  ~NcclComm();

  /// An id that is never used leaks a thread, so make it only once all ranks are ready.
  static ncclUniqueId make_id();

  /// `max_ctas` must be the same on all ranks. 0 leaves it to NCCL.
  void start(const ncclUniqueId& id, int rank, int size, bool blocking, int max_ctas);
  /// Launches what `fill` adds, as one group. `fill` must not throw.
  void launch(CUstream stream, const std::function<void(NcclBatch&)>& fill);
  /// As one group, since sends that cross would otherwise wait for each other.
  void exchange(Buffers sends, Buffers receives, int peer, CUstream stream);
  /// False while a call is still in progress. Throws if the communicator has failed.
  bool call_finished();
  /// In place of the abort, for one that has no call in progress and no kernel running.
  void destroy();
  /// Ends the call in progress and makes its kernels leave their streams, but frees nothing. The
  /// thread can make no other NCCL call until the destructor has returned.
  void stop();

 private:
  CurrentGpu current_;
  GpuGate& gate_;
  GpuGate::Hold stopped_;
  ncclComm_t comm_ = nullptr;
};

}  // namespace manyworld::detail
