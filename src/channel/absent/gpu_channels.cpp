// The GPU channels of a build that had no CUDA toolkit. Such a build can open no Gpu to give them.
#include "channel/gpu_channels.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

[[noreturn]] void refuse() { throw_error(Errc::unavailable, "this build has no GPU channels"); }

}  // namespace

int load_nccl() { refuse(); }
NcclPlace nccl_place_of(const Gpu& /*gpu*/) { refuse(); }
NcclEncryption encrypt_nccl(const Gpu& /*gpu*/, ConstBytes /*secret*/,
                            std::optional<bool> /*wanted*/) {
  refuse();
}
void warm_up_nccl(const Gpu& /*gpu*/) { refuse(); }
std::shared_ptr<Channel> make_nccl_channel(ChannelSetup /*setup*/, const Gpu& /*gpu*/,
                                           int /*max_ctas*/) {
  refuse();
}
std::shared_ptr<Channel> make_cuda_ipc_channel(ChannelSetup /*setup*/, const Gpu& /*gpu*/) {
  refuse();
}
bool nccl_has(const GroupCall& /*call*/) { return false; }
std::shared_ptr<Group> make_nccl_group(GroupSetup /*setup*/, const Gpu& /*gpu*/, int /*max_ctas*/) {
  refuse();
}

}  // namespace manyworld::detail
