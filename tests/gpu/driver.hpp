// What a GPU program does beside Manyworld, through calls that real hardware has too.
#pragma once

#include <cuda.h>

#include <cstddef>

#include "support/wait.hpp"

/// Calls a function of the driver that is loaded, and fails the test unless it succeeds.
#define CALL_CUDA(function, ...) CALL_CUDA_SYMBOL(function, __VA_ARGS__)
#define CALL_CUDA_SYMBOL(symbol, ...) \
  check_cuda(reinterpret_cast<decltype(&symbol)>(cuda_symbol(#symbol))(__VA_ARGS__), #symbol)

namespace manyworld::test {

void* cuda_symbol(const char* name);
void check_cuda(CUresult result, const char* call);

/// Makes a GPU the thread's current one for a scope. Tests otherwise run with none.
class OnGpu {
 public:
  explicit OnGpu(int index = 0);
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu();
};

CUcontext current_context();
/// On GPU 0.
std::size_t free_gpu_bytes();
/// Launches a kernel on GPU 0 for the first time, and waits for the whole device.
void run_a_new_kernel();

/// A kernel on GPU 0 that runs until `finish`, with more work behind it in its stream. Freeing GPU
/// memory waits for it, so declare it after the tensors.
class SlowKernel {
 public:
  enum class In { own_stream, default_stream };

  explicit SlowKernel(In in = In::own_stream);
  SlowKernel(const SlowKernel&) = delete;
  SlowKernel& operator=(const SlowKernel&) = delete;
  ~SlowKernel() { finish(); }

  [[nodiscard]] Stream stream() const { return {stream_}; }
  /// Queues a copy between contiguous GPU tensors, and keeps neither alive.
  void then_copy(const Tensor& to, const Tensor& from) const;
  /// Lets the kernel end, and waits for its stream.
  void finish();

 private:
  CUstream stream_ = nullptr;
  Latch latch_;
  bool finished_ = false;
};

}  // namespace manyworld::test
