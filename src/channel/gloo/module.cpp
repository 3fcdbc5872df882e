// The entry point of the Gloo module.
#include <fcntl.h>
#include <gloo/transport/tcp/device.h>
#include <pthread.h>
#include <sched.h>

#include <future>

#include "channel/gloo/gloo_channel.hpp"

namespace manyworld::detail {

/// Gloo opens this without close-on-exec, and keeps it private. An explicit instantiation may name
/// private members, and so can define this function.
int epoll_descriptor_of(const gloo::transport::tcp::Device& device);

template <auto loop, auto descriptor>
struct EpollDescriptorAt {
  friend int epoll_descriptor_of(const gloo::transport::tcp::Device& device) {
    return (*(device.*loop)).*descriptor;
  }
};
template struct EpollDescriptorAt<&gloo::transport::tcp::Device::loop_,
                                  &gloo::transport::tcp::Loop::fd_>;

namespace {

/// A device's thread spins while another holds the lock of a pair that has input. If it had
/// preempted that thread, it would spin for a whole time slice. SCHED_BATCH, which it inherits from
/// its maker, keeps it from preempting, and changes nothing else about its share of the CPU.
std::shared_ptr<gloo::transport::Device> make_device(const std::string& local_host) {
  return std::async(std::launch::async,
                    [&] {
                      const sched_param none{};
                      if (sched_getscheduler(0) == SCHED_OTHER)
                        sched_setscheduler(0, SCHED_BATCH, &none);
                      pthread_setname_np(pthread_self(), "mw-gloo");
                      auto device = gloo::transport::tcp::CreateDevice(local_host.c_str());
                      const auto& tcp_device = static_cast<gloo::transport::tcp::Device&>(*device);
                      fcntl(epoll_descriptor_of(tcp_device), F_SETFD, FD_CLOEXEC);
                      return device;
                    })
      .get();
}

}  // namespace

std::shared_ptr<gloo::transport::Device> GlooDevices::at(const std::string& local_host) {
  const std::lock_guard lock(mutex_);
  std::erase_if(devices_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<gloo::transport::Device>& known = devices_[local_host];
  std::shared_ptr<gloo::transport::Device> device = known.lock();
  if (!device) known = device = make_device(local_host);
  return device;
}

namespace {

class GlooFactory final : public ChannelFactory {
 public:
  std::shared_ptr<Channel> open(ChannelSetup setup) override {
    return make_gloo_channel(std::move(setup), devices_);
  }
  std::shared_ptr<Group> open_group(GroupSetup setup) override {
    return make_gloo_group(std::move(setup), devices_);
  }

 private:
  std::shared_ptr<GlooDevices> devices_ = std::make_shared<GlooDevices>();
};

std::unique_ptr<ChannelFactory> make_factory() { return std::make_unique<GlooFactory>(); }

}  // namespace
}  // namespace manyworld::detail

extern "C" MANYWORLD_API const manyworld::detail::ChannelModule manyworld_channel_module{
    .make_factory = manyworld::detail::make_factory};
