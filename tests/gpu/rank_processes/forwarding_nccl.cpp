// The functions of NCCL that Manyworld imports, each passed on to the process of its rank.
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "protocol.hpp"
#include "rank_process.hpp"

namespace rank_processes {
namespace {

/// A fault of the forwarding must not pass for one of a peer, which many tests expect.
template <class F>
auto or_die(F&& step) noexcept {
  try {
    return std::forward<F>(step)();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "The forwarding NCCL failed: %s\n", error.what());
    std::abort();
  }
}

struct OpenGroup {
  int depth = 0;
  std::set<ncclComm_t> communicators;
};

struct Shared {
  std::mutex mutex;
  std::map<std::thread::id, OpenGroup> groups;
  /// Kept for good, since `ncclGetLastError` hands out a pointer.
  std::set<std::string> errors;
  const char* last_error = "";
};

Shared& shared() {
  static auto* const state = new Shared;
  return *state;
}

Answer read_answer(const RankProcess& process) {
  Answer answer;
  read_all(process.socket(), &answer);
  if (answer.result == ncclSuccess) return answer;
  const std::lock_guard lock(shared().mutex);
  shared().last_error = shared().errors.emplace(answer.error.data()).first->c_str();
  return answer;
}

Answer ask_any_process(Request::Kind kind) {
  return or_die([&] {
    const RankProcess process;
    const Request request{kind};
    write_all(process.socket(), &request);
    return read_answer(process);
  });
}

struct LocalCall {
  Call call;
  const void* input;
  void* output;
  CUstream stream;
};

/// A call stays in progress until its kernel has ended and its outputs are back. Ranks of one
/// context could deadlock if their streams waited for each other.
class Communicator {
 public:
  Communicator(int size, int rank, bool blocking) : size_(size), rank_(rank), blocking_(blocking) {
    check(cuCtxGetCurrent(&context_));
  }

  ncclResult_t init(const ncclUniqueId& id, int max_ctas) {
    return start({Request::Kind::init, id, size_, rank_, max_ctas}, {});
  }

  void add(LocalCall local) {
    Call& call = local.call;
    using enum Call::Kind;
    const std::size_t bytes = call.count * bytes_of(call.type);
    const std::size_t bytes_of_all = bytes * static_cast<std::size_t>(size_);
    const bool is_root = call.peer == rank_;
    if (call.kind != recv && (call.kind != broadcast || is_root)) {
      call.input_bytes = call.kind == reduce_scatter ? bytes_of_all : bytes;
    }
    if (call.kind != send && (call.kind != reduce || is_root)) {
      call.output_bytes = call.kind == all_gather ? bytes_of_all : bytes;
    }
    group_.push_back(local);
  }

  ncclResult_t launch() {
    const Request request{.kind = Request::Kind::launch, .calls = group_.size()};
    return start(request, std::exchange(group_, {}));
  }

  ncclResult_t state() {
    const std::lock_guard lock(state_mutex_);
    return state_;
  }

  /// Returns once no buffer is in use. The process goes on with NCCL's own abort.
  void abort() {
    {
      const std::lock_guard lock(write_mutex_);
      aborted_ = true;
      const Request request{Request::Kind::abort};
      write_all(process_.socket(), &request);
    }
    await_call();
  }

 private:
  static std::size_t bytes_of(ncclDataType_t type) {
    if (type == ncclInt64 || type == ncclUint64 || type == ncclFloat64) return 8;
    if (type == ncclInt32 || type == ncclUint32 || type == ncclFloat32) return 4;
    return type == ncclFloat16 || type == ncclBfloat16 ? 2 : 1;
  }

  ncclResult_t await_call() {
    std::unique_lock lock(state_mutex_);
    settled_.wait(lock, [this] { return state_ != ncclInProgress; });
    return state_;
  }

  ncclResult_t start(const Request& request, std::vector<LocalCall> calls) {
    {
      const std::lock_guard lock(state_mutex_);
      if (state_ == ncclInProgress) throw std::runtime_error("the last call is still in progress");
      if (state_ != ncclSuccess) return state_;
      state_ = ncclInProgress;
    }
    std::thread([this, request, calls = std::move(calls)] {
      const ncclResult_t result = or_die([&] { return forward(request, calls); });
      const std::lock_guard lock(state_mutex_);
      state_ = result;
      settled_.notify_all();
    }).detach();
    return blocking_ ? await_call() : ncclInProgress;
  }

  ncclResult_t forward(const Request& request, const std::vector<LocalCall>& calls) {
    check(cuCtxSetCurrent(context_));
    const int socket = process_.socket();
    {
      const std::lock_guard lock(write_mutex_);
      if (aborted_) return ncclInternalError;
      write_all(socket, &request);
      for (const LocalCall& local : calls) write_all(socket, &local.call);
      for (const LocalCall& local : calls) {
        std::vector<std::byte> bytes(local.call.input_bytes);
        copy_and_wait(bytes.data(), local.input, bytes.size(), local.stream);
        write_all(socket, bytes.data(), bytes.size());
      }
    }
    if (const ncclResult_t failed = read_answer(process_).result) return failed;
    for (const LocalCall& local : calls) {
      std::vector<std::byte> bytes(local.call.output_bytes);
      read_all(socket, bytes.data(), bytes.size());
      copy_and_wait(local.output, bytes.data(), bytes.size(), local.stream);
    }
    return ncclSuccess;
  }

  int size_;
  int rank_;
  bool blocking_;
  CUcontext context_ = nullptr;
  RankProcess process_;
  std::vector<LocalCall> group_;

  std::mutex write_mutex_;
  bool aborted_ = false;

  std::mutex state_mutex_;
  std::condition_variable settled_;
  ncclResult_t state_ = ncclSuccess;
};

Communicator* communicator_of(ncclComm_t handle) { return reinterpret_cast<Communicator*>(handle); }

ncclResult_t add_call(ncclComm_t handle, const LocalCall& call) {
  ncclGroupStart();
  communicator_of(handle)->add(call);
  {
    const std::lock_guard lock(shared().mutex);
    shared().groups[std::this_thread::get_id()].communicators.insert(handle);
  }
  return ncclGroupEnd();
}

}  // namespace
}  // namespace rank_processes

using namespace rank_processes;

ncclResult_t ncclGetVersion(int* version) {
  static const Answer answer = ask_any_process(Request::Kind::version);
  *version = answer.version;
  return answer.result;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Answer answer = ask_any_process(Request::Kind::unique_id);
  *id = answer.id;
  return answer.result;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return or_die([&] {
    *handle = reinterpret_cast<ncclComm_t>(new Communicator(size, rank, config->blocking != 0));
    return communicator_of(*handle)->init(id, config->maxCTAs);
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  *state = communicator_of(handle)->state();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  or_die([&] { communicator_of(handle)->abort(); });
  delete communicator_of(handle);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) { return ncclCommAbort(handle); }

ncclResult_t ncclGroupStart() {
  const std::lock_guard lock(shared().mutex);
  ++shared().groups[std::this_thread::get_id()].depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  std::unique_lock lock(shared().mutex);
  if (--shared().groups[std::this_thread::get_id()].depth > 0) return ncclSuccess;
  const OpenGroup ended = shared().groups.extract(std::this_thread::get_id()).mapped();
  lock.unlock();
  ncclResult_t result = ncclSuccess;
  for (ncclComm_t handle : ended.communicators) {
    const ncclResult_t launched = or_die([&] { return communicator_of(handle)->launch(); });
    if (result == ncclSuccess) result = launched;
  }
  return result;
}

ncclResult_t ncclSend(const void* buffer, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return add_call(handle, {{Call::Kind::send, count, type, peer}, buffer, nullptr, stream});
}

ncclResult_t ncclRecv(void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return add_call(handle, {{Call::Kind::recv, count, type, peer}, nullptr, buffer, stream});
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t handle, cudaStream_t stream) {
  return add_call(handle, {{Call::Kind::broadcast, count, type, root}, input, output, stream});
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t handle, cudaStream_t stream) {
  return add_call(handle, {{Call::Kind::reduce, count, type, root, op}, input, output, stream});
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return add_call(handle, {{Call::Kind::all_reduce, count, type, 0, op}, input, output, stream});
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  return add_call(handle, {{Call::Kind::all_gather, count, type}, input, output, stream});
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return add_call(handle,
                  {{Call::Kind::reduce_scatter, count, type, 0, op}, input, output, stream});
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "an error in the rank's process"; }

const char* ncclGetLastError(ncclComm_t /*handle*/) {
  const std::lock_guard lock(shared().mutex);
  return shared().last_error;
}
