// Pure: what a member says about its GPU in the handshake, and the route that two such profiles
// give.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "manyworld/backend.hpp"

namespace manyworld::detail {

struct NcclEncryption {
  /// Tells one key from another, and is no secret. Empty if the process's NCCL has none.
  std::string key_name{};
  /// Why what NCCL sends over the network is not encrypted with this manager's token; empty if it
  /// is.
  std::string why_plain{};
};

/// Where NCCL takes a GPU to be.
struct NcclPlace {
  /// NCCL_HOSTID. Members with different values count as being on different machines.
  std::string host{};
  /// The machine and the bus id. The MIG slices of one card have different UUIDs, and share this.
  std::string card{};

  friend bool operator==(const NcclPlace&, const NcclPlace&) = default;
};

struct GpuProfile {
  /// Empty if the member has no GPU.
  std::string uuid{};
  /// The GPUs whose exported memory it can map.
  std::vector<std::string> ipc_reach{};
  /// 0 if it cannot use NCCL, for the reason in `nccl_problem`.
  int nccl_version = 0;
  std::string nccl_problem{};
  NcclPlace nccl_place{};
  NcclEncryption nccl_encryption{};
  /// The world's options of the same names.
  int nccl_message_max_ctas = 0;
  int nccl_collective_max_ctas = 0;

  [[nodiscard]] std::string encode() const;
  /// Bytes that make no sense give a member without a GPU.
  static GpuProfile decode(std::string_view bytes);
};

struct GpuChoice {
  /// Unset if GPU tensors are to be staged through host memory.
  std::optional<Route> route{};
  std::string reason{};
  /// For the route `nccl`, as in NcclEncryption.
  std::string why_plain{};
  /// Tensors are staged until the route's channel has connected. See ChannelTrial.
  bool on_trial = false;
};

/// Such as "2.27.3", for NCCL's code 22703.
std::string nccl_version_text(int code);
/// Why NCCL cannot connect the two; empty if it can.
std::string nccl_obstacle(const GpuProfile& own, const GpuProfile& peer);
/// Both sides of a session come to the same route.
GpuChoice choose_gpu_route(Backend backend, Route link, const GpuProfile& own,
                           const GpuProfile& peer);

}  // namespace manyworld::detail
