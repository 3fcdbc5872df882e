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

inline std::chrono::milliseconds gloo_timeout(Duration timeout) {
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::min<Duration>(timeout, gloo_no_deadline));
}

using WorkerJob = std::function<void()>;

/// Runs `connect`, which owns what it uses, and throws what it throws. Gloo cannot interrupt a
/// connect and a peer that has aborted never answers it, so shortly after `aborted()` this throws
/// and leaves it to time out on its worker.
void connect_or_leave_behind(const std::function<void(WorkerJob)>& run_on_worker, WorkerJob connect,
                             const std::function<bool()>& aborted);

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
