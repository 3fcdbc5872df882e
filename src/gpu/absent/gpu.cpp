// The GPU layer of a build that had no CUDA toolkit.
#include "gpu/gpu.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

[[noreturn]] void refuse() {
  throw_error(Errc::unavailable,
              "this build of Manyworld has no GPU support; build it where cuda.h and nccl.h are "
              "installed");
}

}  // namespace

Gpu& open_gpu(Device /*device*/) { refuse(); }
int count_gpus() { refuse(); }
Device current_gpu() { refuse(); }

}  // namespace manyworld::detail
