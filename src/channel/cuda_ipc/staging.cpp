// GPU memory that two processes map.
#include "channel/cuda_ipc/staging.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "core/workers.hpp"
#include "gpu/gpu_gate.hpp"

namespace manyworld::detail {
namespace {

constexpr auto handle_type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemLocation location_of(const Gpu& gpu) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = gpu.device().index;
  return location;
}

}  // namespace

std::unique_ptr<Staging> Staging::create(const Gpu& gpu, std::size_t bytes) {
  const Driver& driver = Driver::get();
  const CurrentGpu current(gpu);
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = handle_type;
  properties.location = location_of(gpu);
  std::size_t step = 0;
  driver.check(driver.granularity(&step, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
               "size staging memory");

  auto staging = std::make_unique<Staging>(gpu, (bytes + step - 1) / step * step);
  driver.check(retrying([&] {
                 return driver.memory_create(&staging->handle_, staging->bytes_, &properties, 0);
               }),
               cat("allocate ", staging->bytes_, " bytes of GPU memory for staging"));
  staging->map();
  return staging;
}

std::unique_ptr<Staging> Staging::import(const Gpu& gpu, const Fd& descriptor, std::size_t bytes) {
  const Driver& driver = Driver::get();
  const CurrentGpu current(gpu);
  auto staging = std::make_unique<Staging>(gpu, bytes);
  auto* as_pointer = reinterpret_cast<void*>(static_cast<std::intptr_t>(descriptor.get()));
  driver.check(driver.memory_import(&staging->handle_, as_pointer, handle_type),
               "import the peer's staging memory");
  staging->map();
  return staging;
}

void Staging::map() {
  const Driver& driver = Driver::get();
  has_handle_ = true;
  driver.check(driver.address_reserve(&address_, bytes_, 0, 0, 0), "reserve GPU addresses");
  driver.check(driver.map(address_, bytes_, 0, handle_, 0), "map staging memory");
  mapped_ = true;
  const CUmemAccessDesc access{location_of(gpu_), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  driver.check(retrying([&] { return driver.set_access(address_, bytes_, &access, 1); }),
               "reach staging memory");
}

Staging::~Staging() {
  if (!has_handle_) return;
  const auto give_back = [gpu = &gpu_, handle = handle_, address = address_, bytes = bytes_,
                          mapped = mapped_] {
    // Like a free, an unmap may wait for the whole GPU and hold up launches meanwhile.
    const GpuGate::Hold freeing = GpuGate::of(gpu->device()).free();
    const Driver& driver = Driver::get();
    const CurrentGpu current(*gpu, std::nothrow);
    if (!current.active()) return;
    if (mapped) driver.unmap(address, bytes);
    if (address != 0) driver.address_free(address, bytes);
    driver.memory_release(handle);
  };
  // A world that leaves must not wait for the end of a pause.
  GpuGate::of(gpu_.device()).paused() ? run_on_worker(give_back) : give_back();
}

Fd Staging::share() const {
  const Driver& driver = Driver::get();
  const CurrentGpu current(gpu_);
  int exported = -1;
  driver.check(driver.memory_export(&exported, handle_, handle_type, 0), "export staging memory");
  // The driver's call may block, so it cannot run inside Fd::open.
  Fd owned = Fd::open([&] { return fcntl(exported, F_DUPFD_CLOEXEC, 0); });
  const int error = errno;
  close(exported);
  if (!owned)
    throw_error(Errc::resource_exhausted, "cannot export staging memory: ", errno_text(error));
  return owned;
}

}  // namespace manyworld::detail
