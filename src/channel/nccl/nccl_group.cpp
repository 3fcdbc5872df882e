// The group over one NCCL communicator.
#include "channel/gpu_channels.hpp"
#include "core/text.hpp"

namespace manyworld::detail {

bool nccl_has(const GroupCall& /*call*/) { return false; }
std::shared_ptr<Group> make_nccl_group(GroupSetup /*setup*/, const Gpu& /*gpu*/) {
  throw_error(Errc::unavailable, "NCCL has no collectives yet");
}

}  // namespace manyworld::detail
