// What belongs to this process and not to its forked children: descriptors and singletons.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "manyworld/error.hpp"

namespace manyworld::detail {

/// Grows by one in each forked child.
extern std::atomic<std::uint32_t> fork_count;

/// Installs the at-fork hook, once.
void watch_for_forks();

/// Remembers the process that made its owner. An inherited object must be left alone: its locks may
/// be held by threads that the child does not have.
class OriginProcess {
 public:
  [[nodiscard]] bool inherited() const noexcept {
    return forks_ != fork_count.load(std::memory_order_relaxed);
  }

 private:
  std::uint32_t forks_ = fork_count.load(std::memory_order_relaxed);
};

Error forked_error(std::string world = {});

/// The process's one T. It is never destroyed, since detached threads use it, and a forked child
/// gets a new one.
template <class T>
T& per_process() {
  struct Holder {
    OriginProcess origin;
    Holder* parents = nullptr;
    T value;
  };
  static std::atomic<Holder*> current{nullptr};
  Holder* holder = current.load(std::memory_order_acquire);
  if (holder == nullptr || holder->origin.inherited()) {
    watch_for_forks();
    auto fresh = std::make_unique<Holder>();
    fresh->parents = holder;
    if (current.compare_exchange_strong(holder, fresh.get())) holder = fresh.release();
  }
  return holder->value;
}

/// An owned descriptor, which the at-fork hook closes in a child so that peers still see EOF.
class Fd {
 public:
  Fd() = default;
  /// Runs `open`, which returns a close-on-exec descriptor or -1, with forks held off. It must not
  /// block. `errno` is kept.
  static Fd open(const std::function<int()>& open);

  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), origin_(other.origin_) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(origin_, other.origin_);
    return *this;
  }
  ~Fd();

  [[nodiscard]] int get() const noexcept { return fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }

 private:
  int fd_ = -1;
  OriginProcess origin_;
};

/// Never zero, and not repeated by a forked child.
std::uint64_t random_id();

/// It tells this process from every other, where a pid cannot: containers often share theirs.
inline std::uint64_t process_key() {
  struct Key {
    std::uint64_t value = random_id();
  };
  return per_process<Key>().value;
}

}  // namespace manyworld::detail
