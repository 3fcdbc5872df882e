// ThreadedChannel: a Threaded that reports to a ChannelHost, and counts the users of its memory.
#pragma once

#include <utility>

#include "channel/channel.hpp"
#include "channel/threaded.hpp"

namespace manyworld::detail {

class ThreadedChannel : public Channel, protected Threaded {
 public:
  bool abort() final {
    const std::lock_guard lock(mutex);
    fail();
    owes_release_ = memory_users_ != 0;
    return !owes_release_;
  }

 protected:
  explicit ThreadedChannel(ChannelSetup channel_setup)
      : Threaded(channel_setup.run_on_worker), setup(std::move(channel_setup)) {}

  /// The mutex must not be held.
  template <class... Fields>
  void send_control(const Fields&... fields) const {
    setup.host->send_control(control_message(fields...).bytes());
  }

  // These need the mutex held.

  /// Not after a failure.
  void start_using_memory() noexcept { ++memory_users_; }
  void stop_using_memory(UniqueLock& lock) {
    if (--memory_users_ != 0 || !std::exchange(owes_release_, false)) return;
    unlocked(lock, [&] { setup.host->released(); });
  }

  const ChannelSetup setup;

 private:
  void on_exception(const std::exception& error) final { setup.host->failed(error); }

  int memory_users_ = 0;
  bool owes_release_ = false;
};

}  // namespace manyworld::detail
