// NCCL's entry points: they check how they are used, and gather calls into groups.
#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

#include "communicator.hpp"

#if NCCL_VERSION_CODE < NCCL_VERSION(2, 32, 3)
// NOLINTBEGIN(readability-identifier-naming): these are NCCL's names.
struct ncclEncryptionConfig_t {
  std::size_t size;
  unsigned int magic;
  unsigned int version;
  int mode;
  const char* psk;
};
extern "C" ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t* config);
// NOLINTEND(readability-identifier-naming)
#endif

namespace gpu_double {
namespace {

using Communicators = std::map<ncclComm_t, std::shared_ptr<Communicator>>;

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::map<ncclComm_t, Batch> batches;
  /// Those that were aborted in it, and are freed at its end.
  std::vector<std::shared_ptr<Communicator>> stopped;
};

/// The process's one key, under the driver's lock.
struct Encryption {
  std::string key;
};

/// The variable overrides the config, and NCCL's own choice need not be sockets.
bool uses_sockets(const ncclConfig_t& config) {
  const char* name = std::getenv("NCCL_NET");
  if (name == nullptr) name = config.netName;
  return name != nullptr && ::strcasecmp(name, "Socket") == 0;
}

Group& group() { return per_thread<Group>(); }

std::shared_ptr<Communicator> find_communicator(ncclComm_t handle, const std::string& call) {
  const auto found = immortal<Communicators>().find(handle);
  if (found == immortal<Communicators>().end()) {
    violation(call + " on a communicator that was aborted or destroyed");
  }
  if (found->second->owner() != std::this_thread::get_id()) {
    violation(call + " from another thread than the communicator's owner");
  }
  return found->second;
}

std::shared_ptr<Communicator> find_idle(ncclComm_t handle, const std::string& call) {
  std::shared_ptr<Communicator> communicator = find_communicator(handle, call);
  if (communicator->in_progress()) {
    violation(call + " before the previous call was polled to ncclSuccess");
  }
  return communicator;
}

/// With no current context, NCCL would quietly make one on device 0.
Context& require_context(const std::string& call) {
  if (check_context() != CUDA_SUCCESS) violation(call + " with no current CUDA context");
  if (group().depth > 0) violation(call + " inside a group is not modelled");
  return *current_context();
}

/// Zero if the type is not known.
std::size_t size_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt8:
    case ncclUint8:
      return 1;
    case ncclFloat16:
    case ncclBfloat16:
      return 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
      return 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
      return 8;
    default:
      return 0;
  }
}

/// NCCL checks no pointer, so a bad one would be an illegal access that ruins the context.
Region reachable_region(const void* buffer, std::size_t size, const Context& context, Use use) {
  if (size == 0) return {};
  const auto region = find_region(reinterpret_cast<CUdeviceptr>(buffer), size, context, use);
  const Block* block = region ? region->block() : nullptr;
  if (!region || !block || (block->kind == Block::Kind::device && block->context != &context)) {
    violation("an NCCL buffer that the communicator's device cannot reach");
  }
  return *region;
}

/// Checks what all calls have, and lets `add` put the call into the thread's group.
ncclResult_t add_call(const char* name, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream_handle,
                      const std::function<void(Batch&, const Communicator&)>& add) {
  if (handle == nullptr) return fail(ncclInvalidArgument, "the communicator is null");
  const Lock lock = lock_driver();
  const auto communicator = find_idle(handle, name);
  if (const ncclResult_t error = communicator->poll()) return error;
  if (size_of(type) == 0) return fail(ncclInvalidArgument, "invalid type");
  if (peer < 0 || peer >= communicator->size()) return fail(ncclInvalidArgument, "invalid peer");
  const std::shared_ptr<Stream> stream = find_stream(stream_handle);
  if (&stream->context() != &communicator->context()) {
    return fail(ncclUnhandledCudaError, "Cuda failure 'invalid resource handle'");
  }
  if (!group().stopped.empty()) violation(std::string(name) + " in the group of an abort");
  Batch& batch = group().batches[handle];
  add(batch, *communicator);
  if (std::ranges::count(batch.streams, stream) == 0) batch.streams.push_back(stream);
  return ncclSuccess;
}

ncclResult_t add_transfer(bool sending, const void* buffer, std::size_t count, ncclDataType_t type,
                          int peer, ncclComm_t handle, cudaStream_t stream) {
  const auto add = [&](Batch& batch, const Communicator& communicator) {
    const std::size_t size = count * size_of(type);
    const Use use = sending ? Use::read : Use::write;
    batch.transfers.push_back(
        {sending, peer, reachable_region(buffer, size, communicator.context(), use), size});
  };
  return add_call(sending ? "ncclSend" : "ncclRecv", type, peer, handle, stream, add);
}

ncclResult_t add_collective(Collective call, const void* input, void* output, std::size_t count,
                            ncclComm_t handle, cudaStream_t stream) {
  if (call.op > ncclAvg) return fail(ncclInvalidArgument, "invalid reduction operation");
  const auto add = [&](Batch& batch, const Communicator& communicator) {
    const bool is_root = communicator.rank() == call.root;
    call.size = count * size_of(call.type);
    if (is_root || call.kind != Collective::Kind::broadcast) {
      call.input = reachable_region(input, call.size, communicator.context(), Use::read);
    }
    if (is_root || call.kind != Collective::Kind::reduce) {
      call.output = reachable_region(output, call.size, communicator.context(), Use::write);
    }
    batch.collectives.push_back(call);
  };
  return add_call("a collective", call.type, call.root, handle, stream, add);
}

/// Calls `add` with each rank and the offset of its piece in `whole`. NCCL allows `own` to overlap
/// `whole` only as this rank's piece.
ncclResult_t add_pieces(const void* own, const void* whole, std::size_t piece_bytes,
                        ncclComm_t handle,
                        const std::function<ncclResult_t(int, std::size_t)>& add) {
  if (handle == nullptr) return fail(ncclInvalidArgument, "the communicator is null");
  Lock lock = lock_driver();
  const auto communicator = find_idle(handle, "a collective");
  lock.unlock();
  const auto offset_of = [&](int rank) { return static_cast<std::size_t>(rank) * piece_bytes; };
  const auto at = reinterpret_cast<std::uintptr_t>(own);
  const auto start = reinterpret_cast<std::uintptr_t>(whole);
  if (at + piece_bytes > start && at < start + offset_of(communicator->size()) &&
      at != start + offset_of(communicator->rank())) {
    violation("a collective's input and output overlap, and it is not in place");
  }
  count(Gauge::nccl_whole_calls, 1);
  for (int rank = 0; rank < communicator->size(); ++rank) {
    if (const ncclResult_t error = add(rank, offset_of(rank))) return error;
  }
  return ncclSuccess;
}

/// Ends the group that a single call opens for itself.
ncclResult_t end_call(ncclResult_t result) {
  if (result != ncclSuccess) group().error = result;
  const ncclResult_t ended = ncclGroupEnd();
  return result != ncclSuccess ? result : ended;
}

}  // namespace
}  // namespace gpu_double

using namespace gpu_double;

ncclResult_t ncclGetVersion(int* version) {
  *version = nccl_version();
  return ncclSuccess;
}

ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t* config) {
  if (nccl_version() < NCCL_VERSION(2, 32, 3)) violation("this version has no ncclSetEncryption");
  const ncclConfig_t initialised = NCCL_CONFIG_INITIALIZER;
  if (config->magic != initialised.magic || config->size != sizeof *config) {
    return fail(ncclInvalidArgument, "the config is not initialised");
  }
  const std::string_view key = config->mode == 1 && config->psk != nullptr ? config->psk : "";
  if (config->mode != 0 && key.size() < 32) return fail(ncclInvalidArgument, "invalid key");
  const Lock lock = lock_driver();
  if (!immortal<Communicators>().empty()) violation("ncclSetEncryption beside a communicator");
  immortal<Encryption>().key = key;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return start_root(*id) ? ncclSuccess : fail(ncclSystemError, "the root could not listen");
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* given) {
  Context& context = require_context("ncclCommInitRankConfig");
  *handle = nullptr;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  const unsigned int magic = config.magic;
  if (given != nullptr) std::memcpy(&config, given, std::min(given->size, sizeof(config)));
  if (config.magic != magic) return fail(ncclInvalidArgument, "the config is not initialised");
  if (config.maxCTAs != NCCL_CONFIG_UNDEF_INT && config.maxCTAs <= 0) {
    return fail(ncclInvalidArgument, "invalid maxCTAs");
  }
  if (rank < 0 || rank >= size) return fail(ncclInvalidArgument, "invalid rank");
  if (const char* text = std::getenv("NCCL_COMM_BLOCKING")) config.blocking = std::atoi(text);

  Lock lock = lock_driver();
  const auto communicator =
      std::make_shared<Communicator>(context, size, rank, config.blocking != 0, config.maxCTAs);
  *handle = new_handle<ncclComm_t>();
  immortal<Communicators>()[*handle] = communicator;
  const std::string& key = immortal<Encryption>().key;
  if (size > 1 && !key.empty() && uses_sockets(config)) count(Gauge::encrypted_communicators, 1);
  return communicator->init(lock, id, key);
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(handle, size, id, rank, nullptr);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  if (handle == nullptr) return fail(ncclInvalidArgument, "the communicator is null");
  const Lock lock = lock_driver();
  *state = find_communicator(handle, "ncclCommGetAsyncError")->poll();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (handle == nullptr) return ncclSuccess;
  if (check_context() != CUDA_SUCCESS) violation("ncclCommAbort with no current CUDA context");
  Lock lock = lock_driver();
  const auto communicator = find_communicator(handle, "ncclCommAbort");
  immortal<Communicators>().erase(handle);
  communicator->stop(lock);
  if (group().depth == 0) {
    communicator->finish_abort(lock);
  } else {
    count(Gauge::stopped_communicators, 1);
    group().stopped.push_back(communicator);
  }
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  if (handle == nullptr) return ncclSuccess;
  require_context("ncclCommDestroy");
  Lock lock = lock_driver();
  const auto communicator = find_idle(handle, "ncclCommDestroy");
  if (const ncclResult_t error = communicator->poll()) return error;  // Only an abort frees it now.
  immortal<Communicators>().erase(handle);
  communicator->destroy(lock);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group().depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group().depth == 0) return fail(ncclInvalidUsage, "ncclGroupEnd outside a group");
  if (--group().depth > 0) return ncclSuccess;
  Group ended = std::exchange(group(), {});
  if (ended.error != ncclSuccess) return ended.error;
  Lock lock = lock_driver();
  for (const auto& communicator : ended.stopped) {
    count(Gauge::stopped_communicators, -1);
    communicator->finish_abort(lock);
  }
  ncclResult_t result = ncclSuccess;
  for (auto& [handle, batch] : ended.batches) {
    const ncclResult_t launched = find_idle(handle, "ncclGroupEnd")->launch(lock, std::move(batch));
    if (result == ncclSuccess) result = launched;
  }
  return result;
}

ncclResult_t ncclSend(const void* buffer, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  ncclGroupStart();
  return end_call(add_transfer(true, buffer, count, type, peer, handle, stream));
}

ncclResult_t ncclRecv(void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  ncclGroupStart();
  return end_call(add_transfer(false, buffer, count, type, peer, handle, stream));
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t handle, cudaStream_t stream) {
  ncclGroupStart();
  return end_call(add_collective({Collective::Kind::broadcast, type, ncclSum, root}, input, output,
                                 count, handle, stream));
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t handle, cudaStream_t stream) {
  ncclGroupStart();
  return end_call(add_collective({Collective::Kind::reduce, type, op, root}, input, output, count,
                                 handle, stream));
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  ncclGroupStart();
  return end_call(add_collective({Collective::Kind::all_reduce, type, op}, input, output, count,
                                 handle, stream));
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  const auto add = [&](int root, std::size_t offset) {
    return add_collective({Collective::Kind::broadcast, type, ncclSum, root}, input,
                          static_cast<std::byte*>(output) + offset, count, handle, stream);
  };
  ncclGroupStart();
  return end_call(add_pieces(input, output, count * size_of(type), handle, add));
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  const auto add = [&](int root, std::size_t offset) {
    return add_collective({Collective::Kind::reduce, type, op, root},
                          static_cast<const std::byte*>(input) + offset, output, count, handle,
                          stream);
  };
  ncclGroupStart();
  return end_call(add_pieces(output, input, count * size_of(type), handle, add));
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess:
      return "no error";
    case ncclUnhandledCudaError:
      return "unhandled cuda error";
    case ncclSystemError:
      return "unhandled system error";
    case ncclInternalError:
      return "internal error";
    case ncclInvalidArgument:
      return "invalid argument";
    case ncclInvalidUsage:
      return "invalid usage";
    case ncclInProgress:
      return "NCCL operation in progress";
    default:
      return "unknown result code";
  }
}

const char* ncclGetLastError(ncclComm_t /*handle*/) {
  auto& text = per_thread<std::string>();
  text = last_error();
  return text.c_str();
}
