// The public pause_gpu.
#include "core/text.hpp"
#include "gpu/gpu.hpp"
#include "gpu/gpu_gate.hpp"
#include "manyworld/gpu.hpp"

namespace manyworld {

Result<GpuPause> pause_gpu(Device device, Duration timeout) {
  using namespace detail;
  try {
    if (device.type == DeviceType::cpu) {
      throw_error(Errc::invalid_argument, "pause_gpu needs a GPU, not the CPU");
    }
    GpuGate& gate = GpuGate::of(open_gpu(device).device());
    GpuGate::Hold hold = gate.pause(deadline_after(timeout));
    if (!hold) {
      throw_error(Errc::timeout, "could not pause the GPU within ", timeout,
                  ": NCCL is still connecting, or a free still waits for a running kernel");
    }
    return GpuPause(std::move(hold));
  } catch (const Exception& error) {
    return error.error();
  }
}

}  // namespace manyworld
