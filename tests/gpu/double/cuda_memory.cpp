// The driver's entry points for allocating, sharing and mapping memory.
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <span>

#include "memory.hpp"

namespace gpu_double {

struct Shareable {
  Shareable() = default;
  Shareable(const Shareable&) = delete;
  Shareable& operator=(const Shareable&) = delete;
  /// Runs with the lock held.
  ~Shareable() {
    if (created_here) context->used_bytes -= size;
  }

  /// Its `size` bytes are followed by a Trailer.
  Descriptor file;
  std::size_t size = 0;
  Context* context = nullptr;
  bool created_here = false;
  bool exportable = false;
};

struct MemoryPool {
  Context* context = nullptr;
  /// Memory that was freed, and that others cannot have until the pool is trimmed.
  std::size_t kept_bytes = 0;
};

namespace {

constexpr std::size_t granularity = std::size_t{2} << 20U;

struct Trailer {
  static constexpr std::uint32_t expected = 0x67707564;
  std::uint32_t magic = 0;
  int physical = 0;
};

struct Reservation {
  Pages addresses;
  std::size_t size = 0;
};

struct Memory {
  std::map<CUdeviceptr, std::shared_ptr<Block>> blocks;
  std::map<CUdeviceptr, Reservation> reservations;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<Shareable>> shareables;
  std::map<CUmemoryPool, MemoryPool> pools;
  CUmemGenericAllocationHandle last_handle = 0;
};

Memory& memory() { return immortal<Memory>(); }

std::shared_ptr<Block> block_at(CUdeviceptr address) {
  auto next = memory().blocks.upper_bound(address);
  if (next == memory().blocks.begin()) return nullptr;
  const std::shared_ptr<Block>& block = (--next)->second;
  return address - block->address < block->size ? block : nullptr;
}

bool reserved(CUdeviceptr address, std::size_t size) {
  auto next = memory().reservations.upper_bound(address);
  if (next == memory().reservations.begin()) return false;
  --next;
  return address + size <= next->first + next->second.size;
}

bool any_block_in(CUdeviceptr address, std::size_t size) {
  const auto next = memory().blocks.lower_bound(address);
  return block_at(address) || (next != memory().blocks.end() && next->first < address + size);
}

/// New memory is not zero on a GPU. Filling only its start keeps large allocations cheap.
void scribble(const Pages& pages) {
  std::memset(pages.data(), 0xcd, std::min<std::size_t>(pages.size(), 4096));
}

MemoryPool& find_pool(CUmemoryPool handle) {
  const auto found = memory().pools.find(handle);
  if (found == memory().pools.end()) violation("use of an unknown memory pool");
  return found->second;
}

CUresult allocate(Block::Kind kind, std::size_t size, CUdeviceptr& address,
                  CUmemoryPool pool = nullptr) {
  if (const CUresult error = check_context()) return error;
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  const bool on_device = kind == Block::Kind::device;
  const Lock lock = lock_driver();
  if (const CUresult error = check_unsafe_call()) return error;
  if (const CUresult error = injected_failure(Setting::failing_allocations)) return error;
  auto block = std::make_shared<Block>();
  block->kind = kind;
  block->pool = pool != nullptr ? &find_pool(pool) : nullptr;
  block->context = pool != nullptr ? block->pool->context : current_context();
  block->size = size;
  const std::size_t reused = pool != nullptr ? std::min(size, block->pool->kept_bytes) : 0;
  if (on_device && size - reused > block->context->free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  block->bytes = Pages(size, PROT_READ | PROT_WRITE);
  if (on_device) block->addresses = Pages(size, PROT_NONE);
  address = reinterpret_cast<CUdeviceptr>((on_device ? block->addresses : block->bytes).data());
  if (!block->bytes || address == 0) return CUDA_ERROR_OUT_OF_MEMORY;
  ::madvise(block->bytes.data(), size, MADV_HUGEPAGE);
  scribble(block->bytes);
  block->address = address;
  if (pool != nullptr) block->pool->kept_bytes -= reused;
  if (on_device) block->context->used_bytes += size - reused;
  if (!on_device) count(Gauge::pinned_bytes, static_cast<std::int64_t>(size));
  count(Gauge::allocations, 1);
  memory().blocks[address] = std::move(block);
  return CUDA_SUCCESS;
}

std::shared_ptr<Block> block_to_free(Block::Kind kind, CUdeviceptr address) {
  std::shared_ptr<Block> block = block_at(address);
  if (!block || block->address != address || block->kind != kind) {
    violation("a free of memory that is not allocated");
  }
  return block;
}

void free_block(Block& block) {
  if (block.freed.exchange(true)) violation("two threads free the same memory");
  if (block.pool != nullptr) {
    block.pool->kept_bytes += block.size;
  } else if (block.kind == Block::Kind::device) {
    block.context->used_bytes -= block.size;
  } else {
    count(Gauge::pinned_bytes, -static_cast<std::int64_t>(block.size));
  }
  count(Gauge::frees, 1);
  memory().blocks.erase(block.address);
}

CUresult release(Block::Kind kind, CUdeviceptr address) {
  if (const CUresult error = check_context()) return error;
  if (address == 0) return CUDA_SUCCESS;
  Lock lock = lock_driver();
  if (const CUresult error = check_unsafe_call()) return error;
  const std::shared_ptr<Block> block = block_to_free(kind, address);
  if (block->pool == nullptr) block->context->free_synchronously(lock);
  free_block(*block);
  return CUDA_SUCCESS;
}

CUresult check_sharing() {
  if (!initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  return setting(Setting::shareable_memory) != 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult check_properties(const CUmemAllocationProp& properties) {
  if (const CUresult error = check_sharing()) return error;
  if (properties.type != CU_MEM_ALLOCATION_TYPE_PINNED ||
      properties.location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return find_device(properties.location.id) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

const std::shared_ptr<Shareable>& find_shareable(CUmemGenericAllocationHandle handle) {
  const auto found = memory().shareables.find(handle);
  if (found == memory().shareables.end()) violation("use of a released memory handle");
  return found->second;
}

CUmemGenericAllocationHandle add(std::shared_ptr<Shareable> shareable) {
  memory().shareables[++memory().last_handle] = std::move(shareable);
  return memory().last_handle;
}

/// Null unless the range is exactly one mapping.
std::shared_ptr<Block> mapping_at(CUdeviceptr address, std::size_t size) {
  const std::shared_ptr<Block> block = block_at(address);
  const bool whole = block && block->address == address && block->size == size;
  return whole && block->kind == Block::Kind::mapped ? block : nullptr;
}

}  // namespace

std::byte* Region::data() const {
  if (block_ && block_->freed) violation("queued work uses memory that was freed or unmapped");
  return data_;
}

std::optional<Region> find_region(CUdeviceptr address, std::size_t size, const Context& user,
                                  Use use) {
  const std::shared_ptr<Block> block = block_at(address);
  if (!block) {
    if (address == 0 || reserved(address, 1) || any_block_in(address, size)) return std::nullopt;
    return Region(nullptr, reinterpret_cast<std::byte*>(address));
  }
  const std::size_t offset = address - block->address;
  if (size > block->size - offset) return std::nullopt;
  const std::set<int>& allowed = use == Use::read ? block->readers : block->writers;
  if (block->kind == Block::Kind::mapped && !allowed.contains(user.ordinal)) return std::nullopt;
  return Region(block, block->bytes.data() + offset);
}

}  // namespace gpu_double

using namespace gpu_double;

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return allocate(Block::Kind::device, size, *address);
}

CUresult cuMemFree(CUdeviceptr address) { return release(Block::Kind::device, address); }

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned int /*flags*/) {
  CUdeviceptr address = 0;
  const CUresult result = allocate(Block::Kind::pinned, size, address);
  *pointer = reinterpret_cast<void*>(address);
  return result;
}

CUresult cuMemFreeHost(void* pointer) {
  return release(Block::Kind::pinned, reinterpret_cast<CUdeviceptr>(pointer));
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  if (!initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  if (setting(Setting::memory_pools) == 0) return CUDA_ERROR_NOT_SUPPORTED;
  Context* context = find_device(properties->location.id);
  if (context == nullptr || properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
      properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const Lock lock = lock_driver();
  *pool = new_handle<CUmemoryPool>();
  memory().pools[*pool] = {context};
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* grants, size_t count) {
  if (!initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  const Lock lock = lock_driver();
  const int physical = find_pool(pool).context->physical;
  const bool possible = std::ranges::all_of(std::span(grants, count), [&](const auto& grant) {
    const Context* user = find_device(grant.location.id);
    return user != nullptr && can_access(*user, physical);
  });
  return possible ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t bytes_to_keep) {
  if (!initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  if (bytes_to_keep != 0) violation("a trim that keeps memory is not modelled");
  const Lock lock = lock_driver();
  if (const CUresult error = check_unsafe_call()) return error;
  MemoryPool& pool = find_pool(handle);
  pool.context->used_bytes -= std::exchange(pool.kept_bytes, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t size, CUmemoryPool pool,
                                 CUstream /*stream*/) {
  return allocate(Block::Kind::device, size, *address, pool);
}

// It waits for the work in its stream, and for no other.
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  if (const CUresult error = check_context()) return error;
  const Lock lock = lock_driver();
  if (const CUresult error = check_unsafe_call()) return error;
  const std::shared_ptr<Block> block = block_to_free(Block::Kind::device, address);
  const auto stream = find_stream(handle);
  if (stream->record().reached()) {
    free_block(*block);
  } else {
    stream->enqueue([block] {
      const Lock later = lock_driver();
      free_block(*block);
    });
  }
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  if (const CUresult error = check_context()) return error;
  const Lock lock = lock_driver();
  *free = current_context()->free_bytes();
  *total = *free + current_context()->used_bytes;
  return CUDA_SUCCESS;
}

// Unlike cuPointerGetAttribute, it succeeds for a pointer that the driver does not know.
CUresult cuPointerGetAttributes(unsigned int count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  if (!initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  const Lock lock = lock_driver();
  const std::shared_ptr<Block> block = block_at(address);
  for (unsigned int i = 0; i < count; ++i) {
    const auto store = [&](auto value) { std::memcpy(values[i], &value, sizeof(value)); };
    switch (attributes[i]) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: {
        const bool pinned = block && block->kind == Block::Kind::pinned;
        const unsigned int type = pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        store(block ? type : 0U);
        break;
      }
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        store(block ? block->context->ordinal : CU_DEVICE_INVALID);
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        store(block ? address : CUdeviceptr{0});
        break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        store(0U);
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        store(block ? block->address : CUdeviceptr{0});
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        store(block ? block->size : std::size_t{0});
        break;
      default:
        violation("pointer attribute " + std::to_string(attributes[i]) + " is not modelled");
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags /*option*/) {
  if (const CUresult error = check_properties(*properties)) return error;
  *size = granularity;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  if (const CUresult error = check_properties(*properties)) return error;
  if (size == 0 || size % granularity != 0 || flags != 0) return CUDA_ERROR_INVALID_VALUE;
  const Lock lock = lock_driver();
  if (const CUresult error = check_unsafe_call()) return error;
  Context* context = find_device(properties->location.id);
  if (size > context->free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  auto shareable = std::make_shared<Shareable>();
  shareable->file = Descriptor(::memfd_create("gpu-double-memory", MFD_CLOEXEC));
  const Trailer trailer{Trailer::expected, context->physical};
  if (::pwrite(shareable->file.get(), &trailer, sizeof(trailer), static_cast<off_t>(size)) < 0) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  shareable->size = size;
  shareable->context = context;
  shareable->created_here = true;
  shareable->exportable =
      (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0;
  context->used_bytes += size;
  count(Gauge::allocations, 1);
  *handle = add(std::move(shareable));
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  if (const CUresult error = check_sharing()) return error;
  const Lock lock = lock_driver();
  find_shareable(handle);
  memory().shareables.erase(handle);
  count(Gauge::frees, 1);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  if (const CUresult error = check_sharing()) return error;
  const Lock lock = lock_driver();
  const Shareable& shareable = *find_shareable(handle);
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || !shareable.exportable || flags != 0) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const int descriptor = ::fcntl(shareable.file.get(), F_DUPFD_CLOEXEC, 0);
  *static_cast<int*>(out) = descriptor;
  return descriptor >= 0 ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}

// The pointer's value is the descriptor, which stays the caller's.
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* os_handle,
                                        CUmemAllocationHandleType type) {
  if (const CUresult error = check_sharing()) return error;
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_INVALID_VALUE;
  const auto descriptor = static_cast<int>(reinterpret_cast<std::intptr_t>(os_handle));
  const Lock lock = lock_driver();
  auto shareable = std::make_shared<Shareable>();
  shareable->file = Descriptor(::fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  struct stat status {};
  if (::fstat(shareable->file.get(), &status) != 0) return CUDA_ERROR_OPERATING_SYSTEM;
  Trailer trailer;
  const off_t size = status.st_size - static_cast<off_t>(sizeof(trailer));
  if (::pread(descriptor, &trailer, sizeof(trailer), size) < 0 ||
      trailer.magic != Trailer::expected) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  shareable->size = static_cast<std::size_t>(size);
  for (int ordinal = 0; Context* context = find_device(ordinal); ++ordinal) {
    if (context->physical == trailer.physical) shareable->context = context;
  }
  if (shareable->context == nullptr) return CUDA_ERROR_INVALID_DEVICE;
  *handle = add(std::move(shareable));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t alignment,
                             CUdeviceptr /*hint*/, unsigned long long flags) {
  if (const CUresult error = check_sharing()) return error;
  if (size == 0 || size % granularity != 0 || (alignment & (alignment - 1)) != 0 || flags != 0) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  alignment = std::max(alignment, granularity);
  Pages addresses(size + alignment, PROT_NONE);
  if (!addresses) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = (reinterpret_cast<CUdeviceptr>(addresses.data()) + alignment - 1) & ~(alignment - 1);
  const Lock lock = lock_driver();
  memory().reservations[*address] = {std::move(addresses), size};
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  if (const CUresult error = check_sharing()) return error;
  const Lock lock = lock_driver();
  const auto found = memory().reservations.find(address);
  if (found == memory().reservations.end() || found->second.size != size ||
      any_block_in(address, size)) {
    violation("cuMemAddressFree of a range that is mapped, or is not one reservation");
  }
  memory().reservations.erase(found);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  if (const CUresult error = check_sharing()) return error;
  const Lock lock = lock_driver();
  const std::shared_ptr<Shareable>& shareable = find_shareable(handle);
  if (offset != 0 || size != shareable->size) return CUDA_ERROR_NOT_SUPPORTED;
  if (flags != 0 || address % granularity != 0 || !reserved(address, size) ||
      any_block_in(address, size)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  auto block = std::make_shared<Block>();
  block->bytes = Pages(size, shareable->file);
  if (!block->bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  block->kind = Block::Kind::mapped;
  block->context = shareable->context;
  block->address = address;
  block->size = size;
  block->shareable = shareable;
  memory().blocks[address] = std::move(block);
  return CUDA_SUCCESS;
}

// The real one may or may not wait for queued work. This is the worst of both: that work fails, and
// the call waits for it.
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  if (const CUresult error = check_sharing()) return error;
  Lock lock = lock_driver();
  const std::shared_ptr<Block> block = mapping_at(address, size);
  if (!block) return CUDA_ERROR_INVALID_VALUE;
  block->freed = true;
  if (Context* context = current_context()) context->free_synchronously(lock);
  block->shareable.reset();
  memory().blocks.erase(address);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* grants,
                        size_t count) {
  if (const CUresult error = check_sharing()) return error;
  const Lock lock = lock_driver();
  const std::shared_ptr<Block> block = mapping_at(address, size);
  if (!block) return CUDA_ERROR_INVALID_VALUE;
  for (const CUmemAccessDesc& grant : std::span(grants, count)) {
    if (grant.location.type != CU_MEM_LOCATION_TYPE_DEVICE) return CUDA_ERROR_INVALID_VALUE;
    const Context* user = find_device(grant.location.id);
    if (!user || !can_access(*user, block->context->physical)) return CUDA_ERROR_INVALID_DEVICE;
    block->readers.erase(user->ordinal);
    block->writers.erase(user->ordinal);
    if (grant.flags != CU_MEM_ACCESS_FLAGS_PROT_NONE) block->readers.insert(user->ordinal);
    if (grant.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) block->writers.insert(user->ordinal);
  }
  return CUDA_SUCCESS;
}
