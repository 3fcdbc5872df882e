// Gives Manyworld and raw NCCL the same GPUs and the same NCCL settings.
#include "gpu_setup.hpp"

#include <manyworld/gpu.hpp>
#include <stdexcept>

#include "gpu/placement.hpp"

namespace manyworld::bench {

Device place_for_nccl(int process) {
  tools::keep_nccl_on_loopback();
  const int gpus = gpu_count().value();
  if (gpus == 1) {
    tools::share_gpu_over_nccl(process);
    return cuda(0);
  }
  // Nobody shares process 0's GPU, so that every pair has NCCL's own choice of transport.
  return process == 0 ? cuda(0) : cuda(1 + (process - 1) % (gpus - 1));
}

std::string describe_gpus() {
  const Result<int> gpus = gpu_count();
  if (!gpus) throw std::runtime_error("--gpu needs a GPU: " + gpus.error().cause);
  return *gpus == 1 ? "There is one GPU, so NCCL's ranks pose as different hosts and use sockets."
                    : "NCCL's ranks have a GPU each. Both ranks of cuda_ipc are on cuda:0.";
}

}  // namespace manyworld::bench
