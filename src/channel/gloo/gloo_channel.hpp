// The channel over one Gloo pair.
#pragma once

#include <gloo/transport/device.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "channel/channel.hpp"

namespace manyworld::detail {

/// A world's Gloo devices, one per local address. Each costs a thread, so it lives only as long as
/// some channel uses it.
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

}  // namespace manyworld::detail
