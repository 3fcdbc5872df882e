// DriverMemory: takes one GPU's memory and pinned memory from the driver, and gives it back.
#include "gpu/cuda/driver_memory.hpp"

#include <future>

#include "gpu/gpu_gate.hpp"
#include "gpu/running_worlds.hpp"

namespace manyworld::detail {
namespace {

/// It is ready when the jobs that are now in `queue` have run.
std::future<void> end_of_queue(SerialQueue& queue) {
  const auto reached = std::make_shared<std::promise<void>>();
  std::future<void> done = reached->get_future();
  queue.post([reached] { reached->set_value(); });
  return done;
}

CUmemLocation memory_location(int index) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = index;
  return location;
}

void* pointer_at(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

DriverMemory::DriverMemory(const Gpu& gpu, bool has_pools, std::span<const int> peers)
    : gpu_(gpu), pool_stream_(gpu) {
  if (has_pools) make_pool(peers);
}

void DriverMemory::make_pool(std::span<const int> peers) {
  const CurrentGpu current(gpu_);
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = memory_location(gpu_.device().index);
  driver_.check(retrying([&] { return driver_.pool_create(&pool_, &properties); }),
                "create a pool of GPU memory");
  // Enabling peer access, as torch does before it copies between GPUs, does not extend to pools. A
  // refusal here costs only that.
  for (const int peer : peers) {
    const CUmemAccessDesc access{memory_location(peer), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    driver_.pool_set_access(pool_, &access, 1);
  }
}

std::shared_ptr<void> DriverMemory::allocate(std::size_t bytes) {
  if (pool_ == nullptr) return take_from(gpu_slabs_, bytes);
  const CurrentGpu current(gpu_);
  CUdeviceptr address = 0;
  const auto attempt = [&] {
    return driver_.allocate_from_pool(&address, bytes, pool_, pool_stream_.get());
  };
  check_allocation(retrying(attempt), bytes);
  std::shared_ptr<void> memory(pointer_at(address), [this, address](void*) {
    if (!origin_.inherited()) pool_frees_->post([this, address] { free_to_pool(address); });
  });
  pool_stream_.wait();  // Other streams may use it only then.
  return memory;
}

std::shared_ptr<void> DriverMemory::allocate_pinned(std::size_t bytes) {
  return take_from(pinned_slabs_, bytes);
}

void DriverMemory::finish_freeing() const { end_of_queue(*pool_frees_).wait(); }

void DriverMemory::free_slabs(TimePoint deadline) {
  slab_frees_->post([this] { free_unused_slabs(); });
  end_of_queue(*slab_frees_).wait_until(deadline);
}

// The spare buffers are what is kept for reuse, so the pool keeps nothing from the program.
void DriverMemory::free_to_pool(CUdeviceptr address) const {
  const CurrentGpu current(gpu_, std::nothrow);
  if (!current.active()) return;
  retrying([&] { return driver_.free_to_pool(address, pool_stream_.get()); });
  // A pool lets go only of frees that the host has seen end.
  retrying([&] { return driver_.stream_synchronize(pool_stream_.get()); });
  driver_.pool_trim(pool_, 0);
}

std::shared_ptr<void> DriverMemory::take_from(Slabs& slabs, std::size_t bytes) {
  return {slabs.take(bytes), [this, &slabs, bytes](void* start) {
            if (origin_.inherited()) return;
            slabs.give_back(start, bytes);
            if (!RunningWorlds::get().any()) slab_frees_->post([this] { free_unused_slabs(); });
          }};
}

std::shared_ptr<void> DriverMemory::make_gpu_slab(std::size_t bytes) const {
  const CurrentGpu current(gpu_);
  CUdeviceptr address = 0;
  check_allocation(retrying([&] { return driver_.allocate(&address, bytes); }), bytes);
  return {pointer_at(address),
          [this, address](void*) { free_slab([&] { return driver_.free(address); }); }};
}

std::shared_ptr<void> DriverMemory::make_pinned_slab(std::size_t bytes) const {
  constexpr unsigned flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
  const CurrentGpu current(gpu_);
  void* start = nullptr;
  driver_.check(retrying([&] { return driver_.allocate_host(&start, bytes, flags); }),
                cat("allocate ", bytes, " bytes of pinned host memory"));
  return {start, [this](void* slab) { free_slab([&] { return driver_.free_host(slab); }); }};
}

void DriverMemory::free_slab(const std::function<CUresult()>& free) const {
  const CurrentGpu current(gpu_, std::nothrow);
  if (current.active()) retrying(free);
}

void DriverMemory::free_unused_slabs() {
  const RunningWorlds& worlds = RunningWorlds::get();
  for (Slabs* slabs : {&gpu_slabs_, &pinned_slabs_}) {
    if (worlds.any() || !slabs->has_unused()) continue;
    const GpuGate::Hold hold = GpuGate::of(gpu_.device()).free();
    while (!worlds.any() && slabs->remove_unused()) {
    }
  }
}

void DriverMemory::check_allocation(CUresult result, std::size_t bytes) const {
  if (result == CUDA_SUCCESS) return;
  driver_.fail(result,
               cat("allocate ", bytes, " bytes of GPU memory on ", to_string(gpu_.device())));
}

}  // namespace manyworld::detail
