// The entry point of the Gloo module.
#include <gloo/transport/tcp/device.h>

#include "channel/gloo/gloo_channel.hpp"

namespace manyworld::detail {

std::shared_ptr<gloo::transport::Device> GlooDevices::at(const std::string& local_host) {
  const std::lock_guard lock(mutex_);
  std::erase_if(devices_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<gloo::transport::Device>& known = devices_[local_host];
  std::shared_ptr<gloo::transport::Device> device = known.lock();
  if (!device) known = device = gloo::transport::tcp::CreateDevice(local_host.c_str());
  return device;
}

namespace {

class GlooFactory final : public ChannelFactory {
 public:
  std::shared_ptr<Channel> open(ChannelSetup setup) override {
    return make_gloo_channel(std::move(setup), devices_);
  }

 private:
  std::shared_ptr<GlooDevices> devices_ = std::make_shared<GlooDevices>();
};

std::unique_ptr<ChannelFactory> make_factory() { return std::make_unique<GlooFactory>(); }

}  // namespace
}  // namespace manyworld::detail

extern "C" MANYWORLD_API const manyworld::detail::ChannelModule manyworld_channel_module{
    .make_factory = manyworld::detail::make_factory};
