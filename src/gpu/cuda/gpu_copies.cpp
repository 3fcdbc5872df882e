// GpuCopies: the copies to, from and within one GPU.
#include "gpu/cuda/gpu_copies.hpp"

#include "core/layout.hpp"
#include "core/user_code.hpp"
#include "gpu/cuda/copy_batch.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t max_idle_streams = 4;

/// Queues a copy as rows, which the copy engines take without a kernel of ours.
void enqueue_rows(const OwnStream& stream, const Tensor& to, const Tensor& from) {
  constexpr std::int64_t max_pitch = INT32_MAX;
  const Driver& driver = Driver::get();
  auto* target = static_cast<std::byte*>(to.data());
  const auto* source = static_cast<const std::byte*>(from.data());
  const Runs runs(to, from);
  const auto width = static_cast<std::int64_t>(runs.bytes());
  const Runs::Axis row = runs.inner();
  const bool pitched = row.size > 1 && std::min(row.first, row.second) >= width &&
                       std::max(row.first, row.second) <= max_pitch;
  if (!pitched) {
    return runs.visit(
        [&](std::int64_t a, std::int64_t b) { stream.copy(target + a, source + b, runs.bytes()); });
  }
  runs.visit_outer([&](std::int64_t a, std::int64_t b) {
    CUDA_MEMCPY2D copy{};
    copy.dstMemoryType = copy.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
    copy.dstDevice = address_of(target + a);
    copy.dstPitch = static_cast<std::size_t>(row.first);
    copy.srcDevice = address_of(source + b);
    copy.srcPitch = static_cast<std::size_t>(row.second);
    copy.WidthInBytes = runs.bytes();
    copy.Height = static_cast<std::size_t>(row.size);
    const CUresult result = driver.copy_2d(&copy, stream.get());
    if (result != CUDA_ERROR_INVALID_VALUE)
      return driver.check(result, "copy a strided GPU tensor");
    // The driver may refuse a pitch that it did not choose itself.
    for (std::int64_t i = 0; i < row.size; ++i) {
      stream.copy(target + a + i * row.first, source + b + i * row.second, runs.bytes());
    }
  });
}

Reach reach_in(const Tensor& tensor) {
  return reach_of(tensor.shape(), tensor.strides()).value_or(Reach{});
}

/// Whether a GPU tensor comes in small runs that cover much of its extent, as a transposed one
/// does.
bool is_finely_strided(const Tensor& tensor) {
  if (on_cpu(tensor) || tensor.is_contiguous()) return false;
  const Reach reach = reach_in(tensor);
  const Tensor row_major = Tensor::borrow(tensor.data(), tensor.spec().shape, tensor.dtype());
  return Runs(row_major, tensor).bytes() < 256 && (reach.high - reach.low) / 16 < tensor.numel();
}

bool is_scattered_on_cpu(const Tensor& tensor) { return on_cpu(tensor) && !tensor.is_contiguous(); }

}  // namespace

void GpuCopies::copy(const Tensor& to, const Tensor& source) {
  if (to.is_blocks() || source.is_blocks()) return copy_blocks({&to, 1}, {&source, 1});
  // The CPU packs and unpacks far faster than the copy engines move single elements.
  const Tensor from = is_finely_strided(source) ? on_host_with_gaps(source) : source;
  if (on_cpu(from) && on_cpu(to)) return copy_elements(to, from);
  const bool pack = is_scattered_on_cpu(from);
  const bool unpack = is_scattered_on_cpu(to);
  const Tensor packed =
      pack || unpack ? allocate_tensor(to.shape(), to.dtype(), nullptr) : Tensor();
  if (pack) copy_elements(packed, from);
  copy_on_own_stream(unpack ? packed : to, pack ? packed : from);
  if (unpack) copy_elements(to, packed);
}

void GpuCopies::copy_blocks(std::span<const Tensor> to, std::span<const Tensor> from) {
  const auto on_host = [](const Tensor& tensor) {
    return allocate_tensor(tensor.shape(), tensor.dtype(), nullptr);
  };
  // As in `copy`, the CPU packs and unpacks what is scattered in its own memory.
  std::vector<Tensor> targets(to.begin(), to.end());
  std::vector<Tensor> sources(from.begin(), from.end());
  for (std::size_t i = 0; i < to.size(); ++i) {
    if (is_scattered_on_cpu(to[i])) targets[i] = on_host(to[i]);
    if (!is_scattered_on_cpu(from[i])) continue;
    sources[i] = on_host(from[i]);
    copy_elements(sources[i], from[i]);
  }
  on_own_stream([&](const OwnStream& stream) {
    CopyBatch batch(stream);
    for (std::size_t i = 0; i < to.size(); ++i) batch.add(targets[i], sources[i]);
    batch.enqueue();
  });
  for (std::size_t i = 0; i < to.size(); ++i) {
    if (is_scattered_on_cpu(to[i])) copy_elements(to[i], targets[i]);
  }
}

/// The same layout over a host copy of all the memory that the tensor spans.
Tensor GpuCopies::on_host_with_gaps(const Tensor& tensor) {
  const Reach reach = reach_in(tensor);
  const Shape extent{reach.high - reach.low + 1};
  const auto element = static_cast<std::int64_t>(element_bytes(tensor.dtype()));
  const Tensor whole = Tensor::empty(extent, tensor.dtype());
  copy_on_own_stream(
      whole, Tensor::borrow(static_cast<std::byte*>(tensor.data()) + reach.low * element, extent,
                            tensor.dtype(), {}, tensor.device()));
  return whole.view(tensor.spec().shape, {tensor.strides().begin(), tensor.strides().end()},
                    -reach.low);
}

void GpuCopies::copy_on_own_stream(const Tensor& to, const Tensor& from) {
  on_own_stream([&](const OwnStream& stream) {
    if (!to.is_contiguous() || !from.is_contiguous()) return enqueue_rows(stream, to, from);
    stream.copy(to.data(), from.data(), to.nbytes());
  });
}

/// Copies that overlap in time get a stream each, so that no world waits for another's.
void GpuCopies::on_own_stream(const std::function<void(const OwnStream&)>& enqueue) {
  std::unique_ptr<OwnStream> stream;
  if (const std::lock_guard lock(mutex_); !idle_streams_.empty()) {
    stream = std::move(idle_streams_.back());
    idle_streams_.pop_back();
  }
  if (!stream) stream = std::make_unique<OwnStream>(gpu_);
  const CurrentGpu current(gpu_);
  stream->run([&] { enqueue(*stream); });
  const std::lock_guard lock(mutex_);
  if (idle_streams_.size() < max_idle_streams) idle_streams_.push_back(std::move(stream));
}

}  // namespace manyworld::detail
