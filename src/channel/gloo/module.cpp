// The entry point of the Gloo module.
#include <gloo/transport/tcp/device.h>
#include <pthread.h>
#include <sched.h>

#include <future>
#include <optional>

#include "channel/gloo/gloo_channel.hpp"

namespace manyworld::detail {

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
                      return gloo::transport::tcp::CreateDevice(local_host.c_str());
                    })
      .get();
}

}  // namespace

void connect_or_leave_behind(const std::function<void(WorkerJob)>& run_on_worker, WorkerJob connect,
                             const std::function<bool()>& aborted) {
  // A failure crosses as text: ThreadSanitizer cannot see how the runtime shares an exception.
  using Failure = std::optional<std::string>;
  const auto promise = std::make_shared<std::promise<Failure>>();
  std::future<Failure> outcome = promise->get_future();
  run_on_worker([promise, connect = std::move(connect)]() mutable {
    try {
      std::exchange(connect, nullptr)();
      promise->set_value({});
    } catch (const std::exception& error) {
      promise->set_value(error.what());
    }
  });
  for (bool last_chance = false;
       outcome.wait_for(std::chrono::milliseconds(200)) != std::future_status::ready;
       last_chance = aborted()) {
    if (last_chance) throw std::runtime_error("the connect was given up");
  }
  if (const Failure failure = outcome.get()) throw std::runtime_error(*failure);
}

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
