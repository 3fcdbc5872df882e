// Raw NCCL as a contender: a blocking communicator with NCCL's defaults, on one stream.
#include <cuda.h>
#include <dlfcn.h>
#include <nccl.h>

#include <sstream>
#include <stdexcept>
#include <string>

#include "contender.hpp"
#include "gpu_setup.hpp"

// The second step lets cuda.h map a name to its current version.
#define BENCH_SYMBOL(symbol) #symbol
#define BENCH_IMPORT(member, soname, function) \
  decltype(&::function) const member =         \
      reinterpret_cast<decltype(&::function)>(find_symbol(soname, BENCH_SYMBOL(function)))

namespace manyworld::bench {
namespace {

constexpr const char* libcuda = "libcuda.so.1";
constexpr const char* libnccl = "libnccl.so.2";

void* find_symbol(const char* soname, const char* name) {
  void* library = ::dlopen(soname, RTLD_NOW);
  void* symbol = library != nullptr ? ::dlsym(library, name) : nullptr;
  if (symbol == nullptr) throw std::runtime_error(::dlerror());
  return symbol;
}

/// Loaded late, so that the benchmark starts on a machine with no driver.
struct Api {
  BENCH_IMPORT(cuda_error_name, libcuda, cuGetErrorName);
  BENCH_IMPORT(device_get, libcuda, cuDeviceGet);
  BENCH_IMPORT(retain_primary_context, libcuda, cuDevicePrimaryCtxRetain);
  BENCH_IMPORT(set_context, libcuda, cuCtxSetCurrent);
  BENCH_IMPORT(stream_create, libcuda, cuStreamCreate);
  BENCH_IMPORT(stream_destroy, libcuda, cuStreamDestroy);
  BENCH_IMPORT(stream_synchronize, libcuda, cuStreamSynchronize);
  BENCH_IMPORT(event_create, libcuda, cuEventCreate);
  BENCH_IMPORT(event_record, libcuda, cuEventRecord);
  BENCH_IMPORT(event_synchronize, libcuda, cuEventSynchronize);
  BENCH_IMPORT(event_destroy, libcuda, cuEventDestroy);
  BENCH_IMPORT(nccl_error_string, libnccl, ncclGetErrorString);
  BENCH_IMPORT(get_unique_id, libnccl, ncclGetUniqueId);
  BENCH_IMPORT(init_rank, libnccl, ncclCommInitRank);
  BENCH_IMPORT(async_error, libnccl, ncclCommGetAsyncError);
  BENCH_IMPORT(abort, libnccl, ncclCommAbort);
  BENCH_IMPORT(send, libnccl, ncclSend);
  BENCH_IMPORT(recv, libnccl, ncclRecv);
  BENCH_IMPORT(all_reduce, libnccl, ncclAllReduce);
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

void check(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  api().cuda_error_name(result, &name);
  throw std::runtime_error(name != nullptr ? name : "an unknown CUDA error");
}

void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  throw std::runtime_error(std::string("NCCL: ") + api().nccl_error_string(result));
}

ncclUniqueId share_id() {
  ncclUniqueId id{};
  if (own_rank() == 0) {
    check(api().get_unique_id(&id));
    std::string line;
    for (const char byte : id.internal) line += std::to_string(byte) + " ";
    exchange(line);
    return id;
  }
  std::istringstream line(exchange());
  for (char& byte : id.internal) {
    int value = 0;
    if (!(line >> value)) throw std::runtime_error("rank 0 sent no NCCL id");
    byte = static_cast<char>(value);
  }
  return id;
}

class NcclBuffer final : public Buffer {
 public:
  NcclBuffer(ncclComm_t comm, CUstream stream, std::span<std::byte> memory)
      : comm_(comm), stream_(stream), memory_(memory) {
    check(api().event_create(&done_, CU_EVENT_DISABLE_TIMING));
  }
  NcclBuffer(const NcclBuffer&) = delete;
  NcclBuffer& operator=(const NcclBuffer&) = delete;
  ~NcclBuffer() override { api().event_destroy(done_); }

  void post_send() override {
    check(api().send(memory_.data(), memory_.size(), ncclUint8, other_, comm_, stream_));
    check(api().event_record(done_, stream_));
  }
  void post_recv() override {
    check(api().recv(memory_.data(), memory_.size(), ncclUint8, other_, comm_, stream_));
    check(api().event_record(done_, stream_));
  }
  void wait_send() override { check(api().event_synchronize(done_)); }
  void wait_recv() override { check(api().event_synchronize(done_)); }

 private:
  ncclComm_t comm_;
  CUstream stream_;
  std::span<std::byte> memory_;
  int other_ = 1 - own_rank();
  CUevent done_ = nullptr;
};

class NcclEndpoint final : public Endpoint {
 public:
  NcclEndpoint() {
    CUdevice handle = 0;
    CUcontext context = nullptr;
    check(api().device_get(&handle, device_.index));
    check(api().retain_primary_context(&context, handle));
    check(api().set_context(context));
    check(api().stream_create(&stream_, CU_STREAM_NON_BLOCKING));
    check(api().init_rank(&comm_, 2, share_id(), own_rank()));
  }
  NcclEndpoint(const NcclEndpoint&) = delete;
  NcclEndpoint& operator=(const NcclEndpoint&) = delete;
  ~NcclEndpoint() override {
    api().abort(comm_);  // Unlike ncclCommDestroy, it returns after a failure too.
    api().stream_destroy(stream_);
  }

  [[nodiscard]] int rank() const override { return own_rank(); }
  [[nodiscard]] Device device() const override { return device_; }

  std::unique_ptr<Buffer> bind(std::span<std::byte> memory) override {
    return std::make_unique<NcclBuffer>(comm_, stream_, memory);
  }

  Sum bind_sum(std::span<float> values) override {
    return [this, values] {
      check(api().all_reduce(values.data(), values.data(), values.size(), ncclFloat32, ncclSum,
                             comm_, stream_));
      check(api().stream_synchronize(stream_));
    };
  }

  void finish() override {
    ncclResult_t state = ncclSuccess;
    check(api().async_error(comm_, &state));
    check(state);
    exchange();
  }

 private:
  Device device_ = place_for_nccl(own_rank());
  CUstream stream_ = nullptr;
  ncclComm_t comm_ = nullptr;
};

}  // namespace

Contender nccl_contender() {
  return {.system = "nccl", .route = "nccl", .baseline = true, .connect = [] {
            return std::make_unique<NcclEndpoint>();
          }};
}

}  // namespace manyworld::bench
