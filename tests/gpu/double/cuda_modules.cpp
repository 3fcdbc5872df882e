// The driver's entry points for loading PTX and launching its kernels.
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "memory.hpp"
#include "ptx.hpp"

namespace gpu_double {
namespace {

struct LoadedModule {
  Context* context = nullptr;
  std::string text;
};

struct LoadedKernel {
  Context* context = nullptr;
  PtxKernel code;
  bool launched = false;
};

/// Nothing is ever unloaded.
struct Loaded {
  std::map<CUmodule, LoadedModule> modules;
  std::map<CUfunction, LoadedKernel> kernels;
};

Loaded& loaded() { return immortal<Loaded>(); }

/// Unlike a copy, a kernel reaches neither pageable memory nor that of another GPU.
void run_checked_block(const LoadedKernel& kernel, std::span<const std::uint64_t> parameters,
                       unsigned index, unsigned threads) {
  std::vector<Region> used;
  bool on_device = false;
  const auto find_window = [&](std::uint64_t address, std::size_t size, bool store) {
    const Lock lock = lock_driver();
    const auto region = find_region(address, size, *kernel.context, store ? Use::write : Use::read);
    if (!region || region->block() == nullptr || is_on_another_gpu(*region, *kernel.context)) {
      violation("a kernel uses an illegal address");
    }
    const Block& block = *used.emplace_back(*region).block();
    on_device = on_device || block.kind != Block::Kind::pinned;
    return Window{block.address, block.size, region->data() - (address - block.address)};
  };
  const std::size_t stored = run_block(kernel.code, parameters, index, threads, find_window);
  if (on_device) spend(Setting::copy_budget, static_cast<std::int64_t>(stored));
  for (const Region& region : used) static_cast<void>(region.data());
}

}  // namespace
}  // namespace gpu_double

using namespace gpu_double;

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (const CUresult error = check_context()) return error;
  if (setting(Setting::ptx_compiler) == 0) return CUDA_ERROR_JIT_COMPILER_NOT_FOUND;
  const Lock lock = lock_driver();
  *module = new_handle<CUmodule>();
  loaded().modules[*module] = {current_context(), static_cast<const char*>(image)};
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  if (const CUresult error = check_context()) return error;
  const Lock lock = lock_driver();
  if (!loaded().modules.contains(handle)) violation("use of an unknown module");
  const LoadedModule& module = loaded().modules[handle];
  std::optional<PtxKernel> code = parse_kernel(module.text, name);
  if (!code) return CUDA_ERROR_NOT_FOUND;
  if (setting(Setting::idle_kernels) != 0) code->code.assign(1, Instruction{});
  *function = new_handle<CUfunction>();
  loaded().kernels[*function] = {module.context, std::move(*code)};
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned int grid_x, unsigned int grid_y,
                        unsigned int grid_z, unsigned int block_x, unsigned int block_y,
                        unsigned int block_z, unsigned int /*shared_bytes*/, CUstream handle,
                        void** parameters, void** /*extra*/) {
  if (const CUresult error = check_context()) return error;
  if (grid_x == 0 || block_x == 0 || block_x > 1024) return CUDA_ERROR_INVALID_VALUE;
  if (grid_y * grid_z * block_y * block_z != 1) violation("only launches along x are modelled");
  Lock lock = lock_driver();
  if (!loaded().kernels.contains(function)) violation("use of an unknown kernel");
  LoadedKernel& kernel = loaded().kernels[function];
  const std::shared_ptr<Stream> stream = find_stream(handle);
  if (kernel.context != &stream->context()) return CUDA_ERROR_INVALID_HANDLE;
  if (const CUresult error = check_usable(*stream)) return error;
  // The first launch loads the kernel, which cannot happen while an NCCL kernel is on the device.
  if (!std::exchange(kernel.launched, true)) wait_for(lock, kernel.context->nccl_kernels);
  kernel.context->wait_for_frees(lock);
  stream->require_no_nccl_call("cuLaunchKernel");
  count(Gauge::launches, 1);

  std::vector<std::uint64_t> values(kernel.code.parameter_bytes.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::memcpy(&values[i], parameters[i], kernel.code.parameter_bytes[i]);
  }
  stream->enqueue([&kernel, values = std::move(values), grid_x, block_x] {
    // The driver promises no order.
    for (unsigned index = grid_x; index-- > 0;) run_checked_block(kernel, values, index, block_x);
  });
  return CUDA_SUCCESS;
}
