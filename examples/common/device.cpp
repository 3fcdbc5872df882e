// Chooses a rank's GPU, and sets NCCL up where ranks have to share one.
#include "common/device.hpp"

#include <algorithm>

#include "common/output.hpp"
#include "gpu/placement.hpp"
#include "manyworld/gpu.hpp"
#include "process/interrupts.hpp"

namespace demo {
namespace {

/// This process's rank in the demo's lines; nothing if it only starts the others.
std::optional<int> own_number(const Options& options) {
  if (options.chaos) return options.chaos_sender.value_or(0);
  if (options.worlds.empty()) return options.rank;
  const WorldInfo& first = options.worlds.front();
  return first.rank == 0 ? 0 : first.index;
}

int highest_number(const Options& options) {
  if (options.worlds.empty()) return options.size - 1;
  return std::ranges::max(options.worlds, {}, &WorldInfo::index).index;
}

}  // namespace

mw::Device prepare_device(const Options& options) {
  if (options.backend != mw::Backend::nccl) return {};
  // CUDA's threads inherit the blocked signals, and so leave Ctrl-C to the main thread.
  const mw::tools::Interrupts interrupts;
  const mw::Result<int> gpus = mw::gpu_count();
  if (!gpus) throw std::runtime_error("--backend nccl needs a GPU: " + gpus.error().cause);
  const std::optional<int> number = own_number(options);
  if (!number) return {};

  const mw::Device device = mw::tools::gpu_of(*number);
  std::string line = "Rank " + std::to_string(*number) + " uses " + to_string(device);
  if (options.one_machine && highest_number(options) >= *gpus) {
    line += ". Ranks share a GPU, so each poses as a host of its own and NCCL uses sockets: " +
            mw::tools::share_gpu_over_nccl(*number);
  } else if (options.one_machine) {
    mw::tools::keep_nccl_on_loopback();
  }
  if (!options.chaos_sender) print_stderr_line(line);
  mw::warm_up(device).value();
  interrupts.check();
  return device;
}

mw::Tensor on_device(const mw::Tensor& tensor, mw::Device device) {
  return tensor.device() == device ? tensor : tensor.to(device);
}

}  // namespace demo
