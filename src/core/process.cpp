// What belongs to this process and not to its forked children: descriptors and singletons.
#include "core/process.hpp"

#include <pthread.h>
#include <sys/random.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

namespace manyworld::detail {

std::atomic<std::uint32_t> fork_count{0};

namespace {

/// No lock is held across a system call. A thread is often preempted as it returns from one, and
/// on a busy machine every control thread of the process would then wait for it.
struct Descriptors {
  /// A fork holds it, and waits for the changes that are under way.
  std::mutex fork_mutex;
  std::atomic<int> changes{0};
  /// It is taken only during a change.
  std::mutex owned_mutex;
  std::vector<bool> owned;
};

Descriptors& descriptors() {
  static auto* const instance = new Descriptors;
  return *instance;
}

/// Holds forks off while a descriptor is opened or closed.
class DescriptorChange {
 public:
  DescriptorChange() {
    const std::lock_guard lock(all_.fork_mutex);
    ++all_.changes;
  }
  DescriptorChange(const DescriptorChange&) = delete;
  DescriptorChange& operator=(const DescriptorChange&) = delete;
  ~DescriptorChange() { --all_.changes; }

  void set_owned(int fd, bool owned) {
    const auto index = static_cast<std::size_t>(fd);
    const std::lock_guard lock(all_.owned_mutex);
    if (index >= all_.owned.size()) all_.owned.resize(index + 1);
    all_.owned[index] = owned;
  }

 private:
  Descriptors& all_ = descriptors();
};

void prepare_fork() {
  Descriptors& all = descriptors();
  all.fork_mutex.lock();
  while (all.changes != 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
}

void start_child() {
  Descriptors& all = descriptors();
  for (std::size_t fd = 0; fd < all.owned.size(); ++fd) {
    if (all.owned[fd]) ::close(static_cast<int>(fd));
  }
  all.owned.clear();
  fork_count.fetch_add(1, std::memory_order_relaxed);
  all.fork_mutex.unlock();
}

}  // namespace

void watch_for_forks() {
  [[maybe_unused]] static const int installed = pthread_atfork(
      prepare_fork, [] { descriptors().fork_mutex.unlock(); }, start_child);
}

Error forked_error(std::string world) {
  return {
      .code = Errc::forked,
      .world = std::move(world),
      .cause = "this handle was inherited through fork(); make a new WorldManager in the child"};
}

Fd Fd::open(const std::function<int()>& open) {
  watch_for_forks();
  Fd result;
  DescriptorChange change;
  const int fd = open();
  if (fd >= 0) change.set_owned(fd, true);
  result.fd_ = fd;
  return result;
}

Fd::~Fd() {
  if (fd_ < 0 || origin_.inherited()) return;
  const int saved = errno;
  DescriptorChange change;
  change.set_owned(fd_, false);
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
