// The channels for GPU memory. A build without the CUDA toolkit has none.
#pragma once

#include <memory>

#include "channel/channel.hpp"
#include "gpu/gpu.hpp"

namespace manyworld::detail {

/// Loads NCCL and returns its version code. Throws Exception if it cannot be used.
int load_nccl();
/// Makes, uses and destroys a communicator of one rank. Throws Exception.
void warm_up_nccl(const Gpu& gpu);

std::shared_ptr<Channel> make_nccl_channel(ChannelSetup setup, const Gpu& gpu);
std::shared_ptr<Channel> make_cuda_ipc_channel(ChannelSetup setup, const Gpu& gpu);

/// Whether NCCL has this kind of collective for this dtype and operator.
bool nccl_has(const GroupCall& call);
std::shared_ptr<Group> make_nccl_group(GroupSetup setup, const Gpu& gpu);

}  // namespace manyworld::detail
