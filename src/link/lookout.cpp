// Lookout: waits for a peer's beacon to announce its death.
#include "link/lookout.hpp"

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

/// The kernel vouches for this, so one peer cannot pass its beacon off as another's.
using Identity = std::pair<dev_t, ino_t>;

Identity identity_of(const Fd& memory) {
  struct stat info {};
  require_system(fstat(memory.get(), &info) == 0, "fstat");
  return {info.st_dev, info.st_ino};
}

}  // namespace

/// One peer's beacon.
struct Lookout::Sight {
  explicit Sight(const Fd& memory) : identity(identity_of(memory)), page(map_beacon(memory)) {}

  Identity identity;
  std::unique_ptr<const BeaconPage, UnmapBeacon> page;
  const Word& word = page->seats[random_id() % page->seats.size()].word;
  /// The lookouts that refer to it, and those that have yet to be told.
  std::size_t users = 0;
  std::set<const Lookout*> waiting;
};

/// The mutex guards all towers and their sights.
struct Lookout::Registry {
  std::mutex mutex;
  std::vector<std::shared_ptr<Tower>> towers;
};

/// A thread and the beacons that it sleeps on.
class Lookout::Tower {
 public:
  explicit Tower(std::mutex& mutex)
      : mutex_(mutex), thread_(start_thread("mw-lookout", [this] { run(); })) {}
  Tower(const Tower&) = delete;
  Tower& operator=(const Tower&) = delete;
  /// Without the lock.
  ~Tower() {
    closing_ = true;
    ring();
    thread_.join();
  }

  [[nodiscard]] bool full() const noexcept { return sights.size() + 1 >= max_waits; }
  /// Has the thread look at `sights` again.
  void ring() {
    ++bell_;
    wake_all(bell_, FUTEX_WAKE_PRIVATE);
  }

  std::map<Identity, std::unique_ptr<Sight>> sights;

 private:
  void run() {
    std::array<Wait, max_waits> waits;
    bool woke_for_nothing = false;
    for (;;) {
      const std::uint32_t rung = bell_;
      if (closing_) return;
      // The bell is first. If a beacon is unmapped from here on, the bell has rung too.
      waits[0] = wait_on(bell_, rung, FUTEX_PRIVATE_FLAG);
      bool died = false;
      const std::size_t count = 1 + look(std::span(waits).subspan(1), died);
      // Either there is no futex_waitv, or a peer keeps waking us, which must not make us spin.
      if (std::exchange(woke_for_nothing, false) && !died) {
        syscall(SYS_futex, &bell_, FUTEX_WAIT_PRIVATE, rung, &poll_interval);
      }
      syscall(futex_waitv_call, waits.data(), count, 0, nullptr, 0);
      woke_for_nothing = bell_ == rung;
    }
  }

  /// Reports the dead, and returns how many of `waits` it has filled with the living.
  std::size_t look(std::span<Wait> waits, bool& died) {
    const std::lock_guard lock(mutex_);
    std::size_t count = 0;
    for (const auto& [identity, sight] : sights) {
      if (sight->waiting.empty()) continue;
      const std::uint32_t word = sight->word;
      if ((word & FUTEX_OWNER_DIED) == 0) {
        waits[count++] = wait_on(sight->word, word);
        continue;
      }
      died = true;
      wake_all(sight->word, FUTEX_WAKE);  // For any other process in the same seat.
      for (const Lookout* lookout : std::exchange(sight->waiting, {})) lookout->on_death_();
    }
    return count;
  }

  std::mutex& mutex_;
  Word bell_{0};
  std::atomic<bool> closing_{false};
  std::thread thread_;
};

Lookout::Lookout(const Fd& beacon, Job on_death) : on_death_(std::move(on_death)) {
  auto sight = std::make_unique<Sight>(beacon);
  auto& registry = per_process<Registry>();
  const std::lock_guard lock(registry.mutex);
  for (const std::shared_ptr<Tower>& tower : registry.towers) {
    const bool knows_it = tower->sights.contains(sight->identity);
    if (knows_it || (!tower_ && !tower->full())) tower_ = tower;
    if (knows_it) break;
  }
  if (!tower_) tower_ = registry.towers.emplace_back(std::make_shared<Tower>(registry.mutex));
  const Identity identity = sight->identity;
  sight_ = tower_->sights.try_emplace(identity, std::move(sight)).first->second.get();
  ++sight_->users;
  sight_->waiting.insert(this);
  if (sight_->waiting.size() == 1) tower_->ring();
}

Lookout::~Lookout() {
  auto& registry = per_process<Registry>();
  const std::lock_guard lock(registry.mutex);
  sight_->waiting.erase(this);
  if (--sight_->users != 0) return;
  tower_->ring();
  tower_->sights.erase(Identity(sight_->identity));
  if (tower_->sights.empty()) std::erase(registry.towers, tower_);
}

bool Lookout::lit() const noexcept { return sight_->word != 0; }

}  // namespace manyworld::detail
