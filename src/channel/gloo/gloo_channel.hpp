// The Gloo module's channel and group, and what they share.
#pragma once

#include <gloo/transport/device.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "channel/channel.hpp"

namespace manyworld::detail {

/// Gloo's waits get no real deadline, since its timeout also fires on healthy transfers.
inline constexpr std::chrono::milliseconds gloo_no_deadline = std::chrono::hours(24) * 365;
/// A buffer cannot be destroyed while Gloo copies to or from it, so none is larger than this.
inline constexpr std::size_t gloo_chunk_bytes = std::size_t{4} << 20U;

/// How long a dial may take. A peer that is lost ends it sooner.
inline std::chrono::milliseconds gloo_dial_limit(Duration timeout) {
  return 5 * std::chrono::ceil<std::chrono::milliseconds>(
                 std::min<Duration>(timeout, gloo_no_deadline));
}

/// A world's Gloo devices, one per local address. Each costs a thread, so it lives only as long as
/// some channel or group uses it.
class GlooDevices {
 public:
  /// May block, and throws what Gloo throws.
  std::shared_ptr<gloo::transport::Device> at(const std::string& local_host);

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<gloo::transport::Device>> devices_;
};

std::shared_ptr<Channel> make_gloo_channel(ChannelSetup setup,
                                           std::shared_ptr<GlooDevices> devices);
std::shared_ptr<Group> make_gloo_group(GroupSetup setup, std::shared_ptr<GlooDevices> devices);

}  // namespace manyworld::detail
