// A GPU, as the rest of the library sees it: no CUDA type appears here.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "manyworld/tensor.hpp"

namespace manyworld::detail {

/// A point in a stream. Its calls throw Exception.
class GpuEvent {
 public:
  virtual ~GpuEvent() = default;

  [[nodiscard]] virtual bool fired() const = 0;
  virtual void wait() const = 0;
};

/// What memory that the program has dropped waits for before it is used again.
struct FenceRule {
  /// The streams given to `record_stream`, and not the whole GPU.
  bool recorded_streams_only = false;
  /// A wait for the whole GPU spoils a graph's capture, so one serves a batch of this size.
  std::size_t batch_bytes = std::size_t{64} << 20U;
  std::size_t batch_buffers = 1024;
};

/// Its calls throw Exception, leave the thread's current device as it was, and are never made on
/// the control thread or under a session's lock.
class Gpu {
 public:
  /// The same in every process on the machine, whatever CUDA_VISIBLE_DEVICES says.
  using Uuid = std::string;

  virtual ~Gpu() = default;

  [[nodiscard]] virtual Device device() const = 0;
  [[nodiscard]] virtual Uuid uuid() const = 0;
  /// The GPUs whose exported memory this one can map, itself included. Empty if it cannot share.
  [[nodiscard]] virtual std::vector<Uuid> ipc_reach() const = 0;

  /// Throws `invalid_argument` unless `data` is memory of this GPU.
  virtual void check_pointer(const void* data) const = 0;
  /// Throws `invalid_argument` if `stream` is capturing a graph, and does not spoil the capture.
  virtual void refuse_capture(Stream stream) const = 0;
  /// The end of the work that is now in `stream`; null if that has finished. It does not block, and
  /// it refuses a capture.
  [[nodiscard]] virtual std::shared_ptr<const GpuEvent> mark(Stream stream) const = 0;

  /// The same memory, which is fenced by `rule` when it is dropped if `hand_over` was called for
  /// it.
  [[nodiscard]] virtual std::shared_ptr<void> lend(std::shared_ptr<void> memory, std::size_t bytes,
                                                   const FenceRule& rule) const = 0;
  /// As the public function. Throws `invalid_argument` unless `data` is in memory that is lent.
  virtual void record_stream(const void* data, Stream stream) const = 0;

  // These may block. Dropping the memory does not, and waits for no work: none may still use it.

  [[nodiscard]] virtual std::shared_ptr<void> allocate(std::size_t bytes) const = 0;
  [[nodiscard]] virtual std::shared_ptr<void> allocate_pinned(std::size_t bytes) const = 0;
  /// Returns when what has been dropped so far is free. It does not wait for the GPU.
  virtual void finish_freeing() const = 0;
  /// Copies between each pair of `to` and `from`, with one wait and as few launches as it can. A
  /// pair has one shape and dtype, and has elements. One of the two is on this GPU; if the other is
  /// on another GPU, both are contiguous. It uses a stream of its own, and no longer touches any of
  /// them when it returns or throws.
  virtual void copy(std::span<const Tensor> to, std::span<const Tensor> from) = 0;
  /// Runs the program's code so that its CUDA calls do not spoil another thread's capture of a
  /// graph.
  virtual void run_beside_captures(const std::function<void()>& code) const = 0;
  /// Waits for the work that is now in any of the process's streams on this GPU, and for
  /// any pause. It is only for the fence of lent memory.
  virtual void synchronize() const = 0;
};

// These load CUDA on first use, and throw Exception.

/// It lives as long as the process.
Gpu& open_gpu(Device device);
int count_gpus();
/// The calling thread's current CUDA device, or else the first.
Device current_gpu();

/// Copies between tensors of one shape and dtype, wherever they are. It may block.
void copy_tensor(const Tensor& to, const Tensor& from);
/// The same for each pair of `to` and `from`. A GPU gets all of its pairs in one batch.
void copy_each(std::span<const Tensor> to, std::span<const Tensor> from);

}  // namespace manyworld::detail
