// The log lines about dropped requests that failed.
#include "leader/unread_errors.hpp"

#include <new>

namespace manyworld::serving {

void UnreadErrors::add(const Error& error) noexcept {
  if (error.code == Errc::cancelled) return;
  const std::lock_guard lock(mutex_);
  ++total_;
  if (error.cause == cut_off_cause) return;
  ++held_back_;
  latest_ = make_error(error.code, error.cause);
  if (closed_ || Clock::now() >= quiet_until_) log_held_back();
}

void UnreadErrors::flush() noexcept {
  const std::lock_guard lock(mutex_);
  log_held_back();
}

void UnreadErrors::close() noexcept {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  log_held_back();
}

std::uint64_t UnreadErrors::total() const {
  const std::lock_guard lock(mutex_);
  return total_;
}

void UnreadErrors::log_held_back() noexcept {
  if (held_back_ == 0) return;
  try {
    const std::string what =
        held_back_ == 1 ? "a dropped request failed"
                        : std::to_string(held_back_) + " dropped requests failed, the last";
    manager_.log(LogLevel::error,
                 what + " with " + std::string(to_string(latest_.code)) + ": " + latest_.cause);
  } catch (const std::bad_alloc&) {
    return;  // The next line covers these too.
  }
  held_back_ = 0;
  quiet_until_ = Clock::now() + std::chrono::seconds(1);
}

}  // namespace manyworld::serving
