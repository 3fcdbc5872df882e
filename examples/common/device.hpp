// Gets a demo's process ready for `--backend nccl`.
#pragma once

#include "common/options.hpp"

namespace demo {

/// Picks this process's GPU, says which, and warms it up, so that `join` has nothing left to load.
/// Returns the CPU for other backends, and in a process that only starts the ranks.
mw::Device prepare_device(const Options& options);

/// `tensor` itself if it is on `device`, and else a copy there.
mw::Tensor on_device(const mw::Tensor& tensor, mw::Device device);

}  // namespace demo
