// Picks a process's GPU, and sets NCCL's variables.
#include "gpu/placement.hpp"

#include <cstdlib>
#include <string_view>

#include "manyworld/gpu.hpp"

namespace manyworld::tools {

Device gpu_of(int process) { return cuda(process % gpu_count().value()); }

std::string share_gpu_over_nccl(int process) {
  constexpr std::string_view separator = "/rank";
  const char* given = std::getenv("NCCL_HOSTID");
  std::string host = given != nullptr ? given : "manyworld";
  // A child inherits its parent's value, so replace the /rank suffix if there is one.
  host = host.substr(0, host.rfind(separator)).append(separator) + std::to_string(process);
  ::setenv("NCCL_HOSTID", host.c_str(), 1);
  keep_nccl_on_loopback();
  return "NCCL_HOSTID=" + host + " NCCL_SOCKET_IFNAME=" + std::getenv("NCCL_SOCKET_IFNAME");
}

void keep_nccl_on_loopback() { ::setenv("NCCL_SOCKET_IFNAME", "lo", 0); }

}  // namespace manyworld::tools
