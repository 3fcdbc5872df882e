// Beacon: a page of shared memory in which the kernel announces this process's death.
#include "link/beacon.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <mutex>

#include "core/text.hpp"
#include "core/workers.hpp"
#include "link/shared_memory.hpp"

namespace manyworld::detail {
namespace {

static_assert(sizeof(BeaconPage) <= BeaconPage::bytes);
static_assert(sizeof(BeaconPage::Futex) == sizeof(robust_list),
              "one offset serves all the futexes");

/// After sealing, only this process's existing mapping can write to the page.
/// The kernel's F_SEAL_FUTURE_WRITE, which older headers lack.
constexpr int seal_future_write = 0x10;
constexpr int seals = size_seals | seal_future_write;

struct Shared {
  std::mutex mutex;
  std::weak_ptr<const Beacon> beacon;
};

}  // namespace

void UnmapBeacon::operator()(const BeaconPage* page) const noexcept {
  if (!origin.inherited()) munmap(const_cast<BeaconPage*>(page), BeaconPage::bytes);
}

std::unique_ptr<const BeaconPage, UnmapBeacon> map_beacon(const Fd& memory) {
  require_sealed(memory, BeaconPage::bytes, seals);
  return {static_cast<const BeaconPage*>(map_shared(memory, BeaconPage::bytes, PROT_READ)),
          UnmapBeacon()};
}

std::shared_ptr<const Beacon> Beacon::share() {
  auto& shared = per_process<Shared>();
  const std::lock_guard lock(shared.mutex);
  std::shared_ptr<const Beacon> beacon = shared.beacon.lock();
  if (!beacon) shared.beacon = beacon = std::make_shared<const Beacon>();
  return beacon;
}

Beacon::Beacon()
    : memory_(make_shared_memory("manyworld-beacon", BeaconPage::bytes)),
      page_(static_cast<BeaconPage*>(
          map_shared(memory_, BeaconPage::bytes, PROT_READ | PROT_WRITE))) {
  seal(memory_, seals);
  // Nobody waits for the thread to start. Until it has, peers learn of a death from the sockets.
  holder_ = start_thread("mw-beacon", [this] { hold(); });
}

Beacon::~Beacon() {
  released_.set_value();
  holder_.join();
}

void Beacon::set_futexes(std::uint32_t word) noexcept {
  for (BeaconPage::Futex& futex : page_->futexes) futex.word.store(word);
}

void Beacon::hold() {
  // A thread has one list. This one replaces the C library's, which it has no use for.
  robust_list_head* before = nullptr;
  std::size_t before_bytes = 0;
  if (syscall(SYS_get_robust_list, 0, &before, &before_bytes) != 0) return;

  std::array<robust_list, std::tuple_size_v<decltype(BeaconPage::futexes)>> links{};
  robust_list_head head{};
  robust_list* last = &head.list;
  for (robust_list& link : links) last = last->next = &link;
  last->next = &head.list;
  head.futex_offset = reinterpret_cast<std::intptr_t>(page_->futexes.data()) -
                      reinterpret_cast<std::intptr_t>(links.data());
  if (syscall(SYS_set_robust_list, &head, sizeof head) != 0) return;

  // Watchers cannot write, so the bit that asks the kernel to wake them is set for them.
  set_futexes(static_cast<std::uint32_t>(syscall(SYS_gettid)) | FUTEX_WAITERS);
  until_released_.wait();
  set_futexes(0);
  syscall(SYS_set_robust_list, before, before_bytes);
}

}  // namespace manyworld::detail
