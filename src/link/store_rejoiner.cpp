// StoreRejoiner: reports this rank's arrival to each TCPStore that replaces the one it started
// with.
#include "link/store_rejoiner.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <mutex>

#include "core/text.hpp"
#include "core/workers.hpp"
#include "link/torch_store.hpp"

namespace manyworld::detail {

struct StoreRejoiner::State {
  /// The counter that torch's rank 0 waits on.
  static constexpr std::string_view arrivals_key = "init/";
  static constexpr int retry_interval_ms = 100;

  void run() {
    pollfd stopped{stop.get(), POLLIN, 0};
    do {
      try {
        report_and_wait();
      } catch (const std::exception&) {
        // There is no store now, or it went away in the middle. Either way, dial again.
      }
    } while (poll(&stopped, 1, retry_interval_ms) <= 0);
  }

  void report_and_wait() {
    TorchStore store(address, &stop);
    if (store.increment("/" + arrival_key) == 1) {
      for (const std::string& flag : copy_flags()) store.increment("/" + flag);
      store.increment(arrivals_key);
    }
    store.wait_until_closed();
  }

  std::vector<std::string> copy_flags() {
    const std::lock_guard lock(mutex);
    return flags;
  }

  Address address;
  std::string arrival_key;
  OriginProcess origin;
  Fd stop = Fd::open([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  std::mutex mutex;
  std::vector<std::string> flags;
};

StoreRejoiner::StoreRejoiner(std::string host, std::uint16_t port, std::string arrival_key,
                             std::vector<std::string> flags)
    : state_(std::make_shared<State>()) {
  require_system(static_cast<bool>(state_->stop), "cannot open an eventfd");
  state_->address = {std::move(host), port};
  state_->arrival_key = std::move(arrival_key);
  state_->flags = std::move(flags);
  // Detached, since the look-up of a host name cannot be interrupted.
  start_thread("mw-store", [state = state_] { state->run(); }).detach();
}

void StoreRejoiner::add_flag(std::string key) {
  if (state_->origin.inherited()) return;
  const std::lock_guard lock(state_->mutex);
  state_->flags.push_back(std::move(key));
}

void StoreRejoiner::stop() noexcept {
  if (!state_->origin.inherited()) eventfd_write(state_->stop.get(), 1);
}

}  // namespace manyworld::detail
