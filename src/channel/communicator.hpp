// Communicator: a world's channels, and the choice of route for each payload.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "channel/channel.hpp"
#include "channel/gpu_profile.hpp"
#include "channel/group.hpp"
#include "gpu/gpu.hpp"
#include "manyworld/options.hpp"

namespace manyworld::detail {

/// The routes of one session.
struct Routes {
  /// For headers and small host payloads.
  Route link = Route::tcp;
  /// For offered host payloads.
  Route host = Route::tcp;
  /// Why `host` is not `link`; empty if it is.
  std::string host_reason{};
  GpuChoice gpu{};
  /// Whether the backend allows NCCL and NCCL can connect the two, whatever `gpu` says.
  bool nccl_possible = false;
  /// Whether the peer, if it is on this machine, shares this member's loopback. It is known only
  /// where `host` is a channel.
  bool same_network = false;
};

class Communicator {
 public:
  /// Loads what the backend and the device need, so it may block. Throws Exception. `secret` stands
  /// for the manager's token, and is empty unless the manager encrypts with one.
  explicit Communicator(const WorldOptions& options, ConstBytes secret = {});

  /// Whether a host payload travels with its header, rather than being offered.
  [[nodiscard]] bool inlines(std::size_t payload_bytes) const noexcept {
    return payload_bytes <= inline_limit_;
  }
  [[nodiscard]] std::size_t inline_limit() const noexcept { return inline_limit_; }
  /// Null for a world without one.
  [[nodiscard]] Gpu* gpu() const noexcept { return gpu_; }
  [[nodiscard]] Device device() const noexcept { return device_; }

  /// What the peer needs to know to choose the same routes: a GpuProfile, or under a backend with a
  /// host channel, which uses no GPU route, the name of this member's network namespace.
  [[nodiscard]] const std::string& profile() const noexcept { return encoded_profile_; }
  /// Why the backend can never serve a peer with that profile; empty if it can.
  [[nodiscard]] std::string objection_to(std::string_view peer_profile) const;
  [[nodiscard]] Routes choose(Route link, std::string_view peer_profile) const;

  /// The channel of a route that `choose` gave, other than the link. It does not block.
  [[nodiscard]] std::shared_ptr<Channel> open(Route route, ChannelSetup setup) const;

  /// The route whose group runs collectives in host memory; unset if the links do.
  [[nodiscard]] std::optional<Route> host_group() const noexcept { return host_channel_; }
  /// Whether NCCL has this kind of collective for this dtype and operator. It looks at nothing
  /// else, so all ranks agree. A barrier has no tensor, and NCCL does not serve it.
  [[nodiscard]] bool nccl_serves(const GroupCall& call) const;
  /// The group of `host_group()`, or of `Route::nccl` if every pair of ranks has `nccl_possible`.
  /// It does not block.
  [[nodiscard]] std::shared_ptr<Group> open_group(Route route, GroupSetup setup) const;

  /// The same choices for another world, with which it shares nothing. It does not block.
  [[nodiscard]] Communicator fresh() const;

 private:
  void open_device(const WorldOptions& options, ConstBytes secret);

  Backend backend_;
  std::size_t inline_limit_;
  std::optional<Route> host_channel_;
  const ChannelModule* module_ = nullptr;
  std::shared_ptr<ChannelFactory> factory_;
  Device device_;
  Gpu* gpu_ = nullptr;
  GpuProfile profile_;
  std::string encoded_profile_;
};

}  // namespace manyworld::detail
