// What a GPU program does beside Manyworld, through calls that real hardware has too.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "support/wait.hpp"

/// Calls a function of the driver that is loaded, and fails the test unless it succeeds.
#define CALL_CUDA(function, ...) CALL_CUDA_SYMBOL(function, __VA_ARGS__)
#define CALL_CUDA_SYMBOL(symbol, ...) \
  check_cuda(reinterpret_cast<decltype(&symbol)>(cuda_symbol(#symbol))(__VA_ARGS__), #symbol)

namespace manyworld::test {

bool driver_has(const char* name);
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
/// Loads a kernel that does nothing, on GPU 0. Each call gives another.
CUfunction load_idle_kernel();
/// Launches one thread of `kernel`. GPU 0 must be current.
void launch(CUfunction kernel, CUstream stream, void** parameters = nullptr);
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
  /// What it waits for: on the double the latch, and on hardware this word of pinned memory.
  Latch latch_;
  std::uint32_t* flag_ = nullptr;
  bool finished_ = false;
};

}  // namespace manyworld::test
