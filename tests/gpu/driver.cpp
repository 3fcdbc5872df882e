// Reaches the driver by name, so that one program runs on the double and on real hardware.
#include "gpu/driver.hpp"

#include <dlfcn.h>

#include <string>
#include <utility>

namespace manyworld::test {

void* cuda_symbol(const char* name) {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* symbol = library != nullptr ? ::dlsym(library, name) : nullptr;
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

void run_a_new_kernel() {
  constexpr const char* ptx =
      ".version 6.3\n.target sm_75\n.address_size 64\n.visible .entry idle()\n{\n  ret;\n}\n";
  const OnGpu current;
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  CALL_CUDA(cuModuleLoadData, &module, ptx);
  CALL_CUDA(cuModuleGetFunction, &kernel, module, "idle");
  CALL_CUDA(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr);
  CALL_CUDA(cuCtxSynchronize, );
}

SlowKernel::SlowKernel(In in) {
  const OnGpu current;
  if (in == In::own_stream) CALL_CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
  const CUhostFn wait = [](void* latch) { static_cast<const Latch*>(latch)->pass(); };
  CALL_CUDA(cuLaunchHostFunc, stream_, wait, &latch_);
}

void SlowKernel::then_copy(const Tensor& to, const Tensor& from) const {
  const OnGpu current;
  CALL_CUDA(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(to.data()),
            reinterpret_cast<CUdeviceptr>(from.data()), to.nbytes(), stream_);
}

void SlowKernel::finish() {
  if (std::exchange(finished_, true)) return;
  latch_.open();
  const OnGpu current;
  CALL_CUDA(cuStreamSynchronize, stream_);
  if (stream_ != nullptr) CALL_CUDA(cuStreamDestroy, stream_);
}

}  // namespace manyworld::test
