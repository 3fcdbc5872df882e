// Reaches the driver by name, so that one program runs on the double and on real hardware.
#include "gpu/driver.hpp"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <string>
#include <utility>

#include "support/gpus.hpp"

namespace manyworld::test {
namespace {

void* find_in_driver(const char* name) {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return library != nullptr ? ::dlsym(library, name) : nullptr;
}

CUfunction load_kernel(const char* name, const std::string& entry) {
  const std::string ptx = ".version 6.3\n.target sm_75\n.address_size 64\n" + entry;
  const OnGpu current;
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  CALL_CUDA(cuModuleLoadData, &module, ptx.c_str());
  CALL_CUDA(cuModuleGetFunction, &kernel, module, name);
  return kernel;
}

/// Runs until `*flag` is not zero, or for `limit` nanoseconds, so that no test can hang the GPU.
constexpr const char* spin_ptx = R"(
.visible .entry spin(.param .u64 flag, .param .u64 limit)
{
  .reg .pred %waiting;
  .reg .u32 %value;
  .reg .u64 %address, %now, %end;
  ld.param.u64 %address, [flag];
  ld.param.u64 %end, [limit];
  mov.u64 %now, %globaltimer;
  add.u64 %end, %end, %now;
AGAIN:
  nanosleep.u32 1000;
  ld.volatile.u32 %value, [%address];
  mov.u64 %now, %globaltimer;
  setp.eq.u32 %waiting, %value, 0;
  setp.lt.and.u64 %waiting, %now, %end, %waiting;
  @%waiting bra AGAIN;
  ret;
}
)";

/// A real kernel, since a blocked host function can also hold up other streams. Its flags are never
/// freed, since a free waits for the whole GPU.
class SpinKernel {
 public:
  SpinKernel() {
    void* memory = nullptr;
    CALL_CUDA(cuMemHostAlloc, &memory, flag_count * sizeof *flags_, CU_MEMHOSTALLOC_DEVICEMAP);
    flags_ = static_cast<std::uint32_t*>(memory);
  }

  /// Returns the word that ends it.
  std::uint32_t* start(CUstream stream) {
    std::uint32_t* flag = &flags_[started_++ % flag_count];
    *flag = 0;
    std::int64_t limit = long_timeout / 1ns;
    std::array<void*, 2> parameters{&flag, &limit};
    launch(kernel_, stream, parameters.data());
    return flag;
  }

 private:
  static constexpr std::size_t flag_count = 1024;

  CUfunction kernel_ = load_kernel("spin", spin_ptx);
  std::uint32_t* flags_ = nullptr;
  std::atomic<std::size_t> started_ = 0;
};

}  // namespace

bool driver_has(const char* name) { return find_in_driver(name) != nullptr; }

void* cuda_symbol(const char* name) {
  void* symbol = find_in_driver(name);
  if (symbol == nullptr) give_up(std::string("the driver is not loaded, or lacks ") + name);
  return symbol;
}

void check_cuda(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) give_up(std::string(call) + " failed with " + std::to_string(result));
}

OnGpu::OnGpu(int index) {
  CUdevice device = 0;
  CUcontext context = nullptr;
  CALL_CUDA(cuDeviceGet, &device, index);
  CALL_CUDA(cuDevicePrimaryCtxRetain, &context, device);
  CALL_CUDA(cuCtxPushCurrent, context);
}

OnGpu::~OnGpu() {
  CUcontext popped = nullptr;
  CALL_CUDA(cuCtxPopCurrent, &popped);
}

CUcontext current_context() {
  CUcontext context = nullptr;
  CALL_CUDA(cuCtxGetCurrent, &context);
  return context;
}

std::size_t free_gpu_bytes() {
  const OnGpu current;
  std::size_t free = 0;
  std::size_t total = 0;
  CALL_CUDA(cuMemGetInfo, &free, &total);
  return free;
}

CUfunction load_idle_kernel() {
  return load_kernel("idle", ".visible .entry idle()\n{\n  ret;\n}\n");
}

void launch(CUfunction kernel, CUstream stream, void** parameters) {
  CALL_CUDA(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, stream, parameters, nullptr);
}

void run_a_new_kernel() {
  const OnGpu current;
  launch(load_idle_kernel(), nullptr);
  CALL_CUDA(cuCtxSynchronize, );
}

SlowKernel::SlowKernel(In in) {
  const OnGpu current;
  if (in == In::own_stream) CALL_CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
  if (on_double()) {
    const CUhostFn wait = [](void* latch) { static_cast<const Latch*>(latch)->pass(); };
    CALL_CUDA(cuLaunchHostFunc, stream_, wait, &latch_);
  } else {
    static SpinKernel kernel;
    flag_ = kernel.start(stream_);
  }
}

void SlowKernel::then_copy(const Tensor& to, const Tensor& from) const {
  const OnGpu current;
  CALL_CUDA(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(to.data()),
            reinterpret_cast<CUdeviceptr>(from.data()), to.nbytes(), stream_);
}

void SlowKernel::finish() {
  if (std::exchange(finished_, true)) return;
  latch_.open();
  if (flag_ != nullptr) std::atomic_ref(*flag_).store(1);
  const OnGpu current;
  CALL_CUDA(cuStreamSynchronize, stream_);
  if (stream_ != nullptr) CALL_CUDA(cuStreamDestroy, stream_);
}

}  // namespace manyworld::test
