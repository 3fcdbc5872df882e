// What belongs to this process and not to its forked children: descriptors and singletons.
#include "core/process.hpp"

#include <pthread.h>
#include <sys/random.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <random>
#include <vector>

namespace manyworld::detail {

std::atomic<std::uint32_t> fork_count{0};

namespace {

struct Descriptors {
  std::mutex mutex;
  std::vector<bool> owned;
};

Descriptors& descriptors() {
  static auto* const instance = new Descriptors;
  return *instance;
}

void start_child() {
  Descriptors& all = descriptors();
  for (std::size_t fd = 0; fd < all.owned.size(); ++fd) {
    if (all.owned[fd]) ::close(static_cast<int>(fd));
  }
  all.owned.clear();
  fork_count.fetch_add(1, std::memory_order_relaxed);
  all.mutex.unlock();
}

}  // namespace

void watch_for_forks() {
  [[maybe_unused]] static const int installed = pthread_atfork(
      [] { descriptors().mutex.lock(); }, [] { descriptors().mutex.unlock(); }, start_child);
}

Error forked_error(std::string world) {
  return {
      .code = Errc::forked,
      .world = std::move(world),
      .cause = "this handle was inherited through fork(); make a new WorldManager in the child"};
}

Fd Fd::open(const std::function<int()>& open) {
  watch_for_forks();
  Descriptors& all = descriptors();
  Fd result;
  const std::lock_guard lock(all.mutex);
  result.fd_ = open();
  if (result) {
    const auto index = static_cast<std::size_t>(result.fd_);
    if (index >= all.owned.size()) all.owned.resize(index + 1);
    all.owned[index] = true;
  }
  return result;
}

Fd::~Fd() {
  if (fd_ < 0 || origin_.inherited()) return;
  const int saved = errno;
  Descriptors& all = descriptors();
  const std::lock_guard lock(all.mutex);
  all.owned[static_cast<std::size_t>(fd_)] = false;
  ::close(fd_);
  errno = saved;
}

std::uint64_t random_id() {
  std::uint64_t id = 0;
  while (id == 0) {
    if (getrandom(&id, sizeof id, GRND_NONBLOCK) != sizeof id) {
      std::random_device device;
      id = std::uniform_int_distribution<std::uint64_t>()(device);
    }
  }
  return id;
}

}  // namespace manyworld::detail
