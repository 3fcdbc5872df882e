// CopyBatch: many copies that go to the driver in one call.
#include "gpu/cuda/copy_batch.hpp"

#include <utility>

#include "core/layout.hpp"

namespace manyworld::detail {

void CopyBatch::add(const Tensor& to, const Tensor& from) {
  if (to.nbytes() == 0) return;
  const auto* target = static_cast<const std::byte*>(to.data());
  const auto* source = static_cast<const std::byte*>(from.data());
  const Runs runs(to, from);
  // Runs join only within a tensor, since no copy may reach from one allocation into the next.
  bool may_join = false;
  runs.visit([&](std::int64_t a, std::int64_t b) {
    const CUdeviceptr next_to = address_of(target + a);
    const CUdeviceptr next_from = address_of(source + b);
    if (std::exchange(may_join, true) && targets_.back() + sizes_.back() == next_to &&
        sources_.back() + sizes_.back() == next_from) {
      sizes_.back() += runs.bytes();
    } else {
      add_run(next_to, next_from, runs.bytes());
    }
  });
}

void CopyBatch::add_run(CUdeviceptr to, CUdeviceptr from, std::size_t bytes) {
  // It bounds the lists at 24 MiB.
  constexpr std::size_t max_copies = std::size_t{1} << 20U;
  if (sizes_.size() == max_copies) enqueue();
  targets_.push_back(to);
  sources_.push_back(from);
  sizes_.push_back(bytes);
}

void CopyBatch::enqueue() {
  if (sizes_.size() < 2 || !enqueue_as_one()) {
    const Driver& driver = Driver::get();
    for (std::size_t i = 0; i < sizes_.size(); ++i) {
      driver.check(driver.copy(targets_[i], sources_[i], sizes_[i], stream_.get()), "copy blocks");
    }
  }
  targets_.clear();
  sources_.clear();
  sizes_.clear();
}

bool CopyBatch::enqueue_as_one() {
#if CUDA_VERSION >= 12080
  // This is CUDA 12.8's form, which later drivers keep under this name.
  using Function =
      CUresult (*)(CUdeviceptr * targets, CUdeviceptr * sources, std::size_t * sizes,
                   std::size_t count, CUmemcpyAttributes * attributes, std::size_t * first_copies,
                   std::size_t attribute_count, std::size_t * failed_copy, CUstream stream);
  const Driver& driver = Driver::get();
  static const auto copy_batch = driver.library.find_if_present<Function>("cuMemcpyBatchAsync");
  if (copy_batch == nullptr) return false;
  CUmemcpyAttributes attributes{};
  attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  std::size_t first_copy = 0;
  std::size_t failed_copy = 0;
  const CUresult result = copy_batch(targets_.data(), sources_.data(), sizes_.data(), sizes_.size(),
                                     &attributes, &first_copy, 1, &failed_copy, stream_.get());
  if (result == CUDA_ERROR_NOT_SUPPORTED) return false;
  driver.check(result, "copy a batch of blocks");
  return true;
#else
  return false;
#endif
}

}  // namespace manyworld::detail
