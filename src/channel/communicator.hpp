// Communicator: a world's channels, and the choice of route for each payload.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "channel/channel.hpp"
#include "manyworld/backend.hpp"

namespace manyworld::detail {

class Communicator {
 public:
  /// Loads the backend's module, so it may block. Throws Exception.
  Communicator(Backend backend, std::size_t inline_limit);

  /// Whether a payload travels with its header, rather than being offered.
  [[nodiscard]] bool inlines(std::size_t payload_bytes) const noexcept {
    return payload_bytes <= inline_limit_;
  }
  /// The route of offered payloads in a session whose link is `link`.
  [[nodiscard]] Route route_over(Route link) const noexcept { return channel_.value_or(link); }
  /// Why offered payloads do not take the link; empty if they do.
  [[nodiscard]] std::string reason() const;

  /// The channel of `route_over`, for a session whose link that is not.
  [[nodiscard]] std::shared_ptr<Channel> open(ChannelSetup setup) const;

  /// The same choices for another world, with which it shares nothing. It does not block.
  [[nodiscard]] Communicator fresh() const;

 private:
  std::size_t inline_limit_;
  std::optional<Route> channel_;
  const ChannelModule* module_ = nullptr;
  std::shared_ptr<ChannelFactory> factory_;
};

}  // namespace manyworld::detail
