// manyworld_nccl_rank: is one rank of one communicator after another, on the machine's own NCCL.
// Its standard input is the socket.
#include <poll.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <iostream>
#include <utility>
#include <vector>

#include "protocol.hpp"

namespace rank_processes {
namespace {

constexpr int test_process = STDIN_FILENO;

bool has_request() {
  pollfd input{.fd = test_process, .events = POLLIN, .revents = 0};
  const timespec pause{.tv_sec = 0, .tv_nsec = 100'000};
  return ::ppoll(&input, 1, &pause, nullptr) > 0;
}

class Rank {
 public:
  void serve(const Request& request) {
    Answer answer;
    std::vector<Call> calls(request.calls);
    switch (request.kind) {
      case Request::Kind::version:
        answer.result = ncclGetVersion(&answer.version);
        break;
      case Request::Kind::unique_id:
        answer.result = ncclGetUniqueId(&answer.id);
        break;
      case Request::Kind::init:
        answer.result = settle(init(request));
        break;
      case Request::Kind::launch:
        read_all(test_process, calls.data(), calls.size());
        read_inputs(calls);
        answer.result = settle(launch(calls));
        break;
      case Request::Kind::abort:
        return abort();
    }
    if (answer.result != ncclSuccess) {
      std::strncpy(answer.error.data(), ncclGetLastError(nullptr), answer.error.size() - 1);
    }
    write_all(test_process, &answer);
    if (answer.result == ncclSuccess) write_outputs(calls);
  }

 private:
  struct Buffers {
    std::byte* input;
    std::byte* output;
  };

  ncclResult_t init(const Request& request) {
    if (stream_ == nullptr) {
      CUcontext context = nullptr;
      check(cuInit(0));
      check(cuDevicePrimaryCtxRetain(&context, 0));
      check(cuCtxSetCurrent(context));
      check(cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING));
    }
    // Only the fields of NCCL 2.17, which every later version reads.
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.size = offsetof(ncclConfig_t, netName) + sizeof config.netName;
    config.version = NCCL_VERSION(2, 17, 0);
    config.blocking = 0;
    config.maxCTAs = request.max_ctas;
    return ncclCommInitRankConfig(&comm_, request.size, request.id, request.rank, &config);
  }

  void read_inputs(const std::vector<Call>& calls) {
    const auto aligned = [](std::size_t bytes) { return (bytes + 255) / 256 * 256; };
    std::size_t total = 0;
    for (const Call& call : calls) total += aligned(call.input_bytes) + aligned(call.output_bytes);
    if (total > capacity_) {
      if (capacity_ > 0) check(cuMemFree(memory_));
      check(cuMemAlloc(&memory_, capacity_ = total));
    }
    buffers_.clear();
    auto* next = reinterpret_cast<std::byte*>(memory_);
    for (const Call& call : calls) {
      const Buffers& buffers =
          buffers_.emplace_back(Buffers{next, next + aligned(call.input_bytes)});
      next = buffers.output + aligned(call.output_bytes);
      std::vector<std::byte> bytes(call.input_bytes);
      read_all(test_process, bytes.data(), bytes.size());
      copy_and_wait(buffers.input, bytes.data(), bytes.size(), stream_);
    }
  }

  void write_outputs(const std::vector<Call>& calls) const {
    for (std::size_t i = 0; i < calls.size(); ++i) {
      std::vector<std::byte> bytes(calls[i].output_bytes);
      copy_and_wait(bytes.data(), buffers_[i].output, bytes.size(), stream_);
      write_all(test_process, bytes.data(), bytes.size());
    }
  }

  [[nodiscard]] ncclResult_t launch(const std::vector<Call>& calls) const {
    ncclGroupStart();
    // The end of a group reports the errors of its calls.
    for (std::size_t i = 0; i < calls.size(); ++i) add(calls[i], buffers_[i]);
    return ncclGroupEnd();
  }

  ncclResult_t add(const Call& call, Buffers buffers) const {
    const auto [in, out] = buffers;
    switch (call.kind) {
      case Call::Kind::send:
        return ncclSend(in, call.count, call.type, call.peer, comm_, stream_);
      case Call::Kind::recv:
        return ncclRecv(out, call.count, call.type, call.peer, comm_, stream_);
      case Call::Kind::broadcast:
        return ncclBroadcast(in, out, call.count, call.type, call.peer, comm_, stream_);
      case Call::Kind::reduce:
        return ncclReduce(in, out, call.count, call.type, call.op, call.peer, comm_, stream_);
      case Call::Kind::all_reduce:
        return ncclAllReduce(in, out, call.count, call.type, call.op, comm_, stream_);
      case Call::Kind::all_gather:
        return ncclAllGather(in, out, call.count, call.type, comm_, stream_);
      case Call::Kind::reduce_scatter:
        return ncclReduceScatter(in, out, call.count, call.type, call.op, comm_, stream_);
    }
    return ncclInvalidArgument;
  }

  /// Waits for a call and its kernel, or for the next request, which can only be an abort.
  [[nodiscard]] ncclResult_t settle(ncclResult_t state) const {
    while (state == ncclSuccess || state == ncclInProgress) {
      if (const ncclResult_t failed = ncclCommGetAsyncError(comm_, &state)) return failed;
      if (state == ncclSuccess) {
        const CUresult kernel = cuStreamQuery(stream_);
        if (kernel == CUDA_SUCCESS) break;
        if (kernel != CUDA_ERROR_NOT_READY) return ncclUnhandledCudaError;
      }
      if (has_request()) return ncclInternalError;
    }
    return state;
  }

  void abort() {
    if (comm_ == nullptr) return;
    ncclCommAbort(std::exchange(comm_, nullptr));
    check(cuStreamSynchronize(stream_));
  }

  ncclComm_t comm_ = nullptr;
  CUstream stream_ = nullptr;
  CUdeviceptr memory_ = 0;
  std::size_t capacity_ = 0;
  /// Those of each call of the last launch, in `memory_`.
  std::vector<Buffers> buffers_;
};

}  // namespace
}  // namespace rank_processes

int main() {
  using namespace rank_processes;
  ::setenv("NCCL_HOSTID", ("process" + std::to_string(::getpid())).c_str(), 1);
  Rank rank;
  try {
    for (char next = 0; ::recv(test_process, &next, 1, MSG_PEEK) > 0;) {
      Request request{};
      read_all(test_process, &request);
      rank.serve(request);
    }
  } catch (const std::exception& error) {
    std::cerr << "manyworld_nccl_rank: " << error.what() << '\n';
    std::_Exit(EXIT_FAILURE);
  }
  // NCCL's threads may still run.
  std::_Exit(EXIT_SUCCESS);
}
