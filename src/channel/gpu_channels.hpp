// The channels for GPU memory. A build without the CUDA toolkit has none.
#pragma once

#include <memory>
#include <optional>

#include "channel/channel.hpp"
#include "channel/gpu_profile.hpp"
#include "gpu/gpu.hpp"

namespace manyworld::detail {

/// Loads NCCL and returns its version code. Throws Exception if it cannot be used.
int load_nccl();
/// It may block, and throws Exception.
NcclPlace nccl_place_of(const Gpu& gpu);
/// Gives NCCL a key that is made from `secret`, if it can take one. Only the process's first call
/// does that, and must come before any communicator of several ranks. `secret` is empty if the
/// manager does not encrypt, and `wanted` is the user's choice. It may block, and throws Exception.
NcclEncryption encrypt_nccl(const Gpu& gpu, ConstBytes secret, std::optional<bool> wanted);
/// Makes, uses and destroys a communicator of one rank. Throws Exception.
void warm_up_nccl(const Gpu& gpu);

/// `max_ctas` is the most thread blocks that a kernel may take, or 0 for NCCL's own choice.
std::shared_ptr<Channel> make_nccl_channel(ChannelSetup setup, const Gpu& gpu, int max_ctas);
std::shared_ptr<Channel> make_cuda_ipc_channel(ChannelSetup setup, const Gpu& gpu);

/// Whether NCCL has this kind of collective for this dtype and operator.
bool nccl_has(const GroupCall& call);
std::shared_ptr<Group> make_nccl_group(GroupSetup setup, const Gpu& gpu, int max_ctas);

}  // namespace manyworld::detail
