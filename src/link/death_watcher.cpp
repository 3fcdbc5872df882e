// DeathWatcher: waits for a peer's beacon to announce its death.
#include "link/death_watcher.hpp"

#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "core/text.hpp"
#include "link/beacon.hpp"

namespace manyworld::detail {
namespace {

using Word = std::atomic<std::uint32_t>;

/// The kernel's `struct futex_waitv`, which older headers lack.
struct Wait {
  std::uint64_t expected = 0;
  std::uint64_t address = 0;
  std::uint32_t flags = 0;
  std::uint32_t reserved = 0;
};
constexpr long futex_waitv_call = 449;
constexpr std::size_t max_waits = 128;
constexpr std::uint32_t word_of_32_bits = 2;

constexpr timespec poll_interval{.tv_sec = 0, .tv_nsec = 5'000'000};

Wait wait_on(const Word& word, std::uint32_t expected, std::uint32_t flags = 0) {
  return {expected, reinterpret_cast<std::uintptr_t>(&word), word_of_32_bits | flags};
}

void wake_all(const Word& word, int operation) { syscall(SYS_futex, &word, operation, INT_MAX); }

/// A beacon's device and inode. They come from the kernel, so one peer cannot pass its beacon off
/// as another's.
using BeaconId = std::pair<dev_t, ino_t>;

BeaconId beacon_id_of(const Fd& memory) {
  struct stat info {};
  require_system(fstat(memory.get(), &info) == 0, "fstat");
  return {info.st_dev, info.st_ino};
}

}  // namespace

/// One peer's beacon.
struct DeathWatcher::WatchedPeer {
  explicit WatchedPeer(const Fd& memory)
      : beacon_id(beacon_id_of(memory)), page(map_beacon(memory)) {}

  BeaconId beacon_id;
  std::unique_ptr<const BeaconPage, UnmapBeacon> page;
  const Word& word = page->futexes[random_id() % page->futexes.size()].word;
  /// How many DeathWatchers refer to it, and those whose `on_death` has not been called yet.
  std::size_t users = 0;
  std::set<const DeathWatcher*> waiting;
};

/// The mutex guards the list, and each thread's `peers`.
struct DeathWatcher::Registry {
  std::mutex mutex;
  std::vector<std::shared_ptr<WaiterThread>> threads;
};

/// A thread and the beacons that it sleeps on.
class DeathWatcher::WaiterThread {
 public:
  explicit WaiterThread(std::mutex& mutex)
      : mutex_(mutex), thread_(start_thread("mw-death-watch", [this] { run(); })) {}
  WaiterThread(const WaiterThread&) = delete;
  WaiterThread& operator=(const WaiterThread&) = delete;
  /// It joins the thread, so the registry's mutex must not be held.
  ~WaiterThread() {
    closing_ = true;
    wake();
    thread_.join();
  }

  [[nodiscard]] bool full() const noexcept { return peers.size() + 1 >= max_waits; }
  /// Has the thread look at `peers` again.
  void wake() {
    ++wake_count_;
    wake_all(wake_count_, FUTEX_WAKE_PRIVATE);
  }

  std::map<BeaconId, std::unique_ptr<WatchedPeer>> peers;

 private:
  void run() {
    std::array<Wait, max_waits> waits;
    bool woke_for_nothing = false;
    for (;;) {
      const std::uint32_t seen_wakes = wake_count_;
      if (closing_) return;
      // The wait ends at once if `wake` has been called since. So it never sleeps on a beacon that
      // has been unmapped.
      waits[0] = wait_on(wake_count_, seen_wakes, FUTEX_PRIVATE_FLAG);
      bool died = false;
      const std::size_t count = 1 + report_deaths(std::span(waits).subspan(1), died);
      // Either there is no futex_waitv, or a peer keeps waking us, which must not make us spin.
      if (std::exchange(woke_for_nothing, false) && !died) {
        syscall(SYS_futex, &wake_count_, FUTEX_WAIT_PRIVATE, seen_wakes, &poll_interval);
      }
      syscall(futex_waitv_call, waits.data(), count, 0, nullptr, 0);
      woke_for_nothing = wake_count_ == seen_wakes;
    }
  }

  /// Calls `on_death` for each peer that has died. Fills `waits` with the others, and returns their
  /// number.
  std::size_t report_deaths(std::span<Wait> waits, bool& died) {
    const std::lock_guard lock(mutex_);
    std::size_t count = 0;
    for (const auto& [beacon_id, peer] : peers) {
      if (peer->waiting.empty()) continue;
      const std::uint32_t word = peer->word;
      if ((word & FUTEX_OWNER_DIED) == 0) {
        waits[count++] = wait_on(peer->word, word);
        continue;
      }
      died = true;
      wake_all(peer->word, FUTEX_WAKE);  // Other processes may wait on it too.
      for (const DeathWatcher* watcher : std::exchange(peer->waiting, {})) watcher->on_death_();
    }
    return count;
  }

  std::mutex& mutex_;
  Word wake_count_{0};
  std::atomic<bool> closing_{false};
  std::thread thread_;
};

DeathWatcher::DeathWatcher(const Fd& beacon, Job on_death) : on_death_(std::move(on_death)) {
  const BeaconId beacon_id = beacon_id_of(beacon);
  auto& registry = per_process<Registry>();
  const std::lock_guard lock(registry.mutex);
  for (const std::shared_ptr<WaiterThread>& thread : registry.threads) {
    const bool knows_it = thread->peers.contains(beacon_id);
    if (knows_it || (!waiter_ && !thread->full())) waiter_ = thread;
    if (knows_it) break;
  }
  // Many sessions can be with one process, whose beacon is mapped for the first.
  const bool known = waiter_ && waiter_->peers.contains(beacon_id);
  auto peer = known ? nullptr : std::make_unique<WatchedPeer>(beacon);
  if (!waiter_)
    waiter_ = registry.threads.emplace_back(std::make_shared<WaiterThread>(registry.mutex));
  peer_ = waiter_->peers.try_emplace(beacon_id, std::move(peer)).first->second.get();
  ++peer_->users;
  peer_->waiting.insert(this);
  if (peer_->waiting.size() == 1) waiter_->wake();
}

DeathWatcher::~DeathWatcher() {
  auto& registry = per_process<Registry>();
  const std::lock_guard lock(registry.mutex);
  peer_->waiting.erase(this);
  if (--peer_->users != 0) return;
  waiter_->wake();
  waiter_->peers.erase(BeaconId(peer_->beacon_id));
  if (waiter_->peers.empty()) std::erase(registry.threads, waiter_);
}

bool DeathWatcher::armed() const noexcept { return peer_->word != 0; }

}  // namespace manyworld::detail
