// UnreadErrors: counts and logs the requests that failed with nobody to see their error.
#pragma once

#include <mutex>
#include <string>

#include "common.hpp"
#include "manyworld/manager.hpp"

namespace manyworld::serving {

/// The cause of a request that `close` cut off, which `close` reports itself.
inline constexpr std::string_view cut_off_cause = "the pool closed before the request had finished";

/// Thread-safe. It logs one line a second at most, and that line covers all since the last.
class UnreadErrors {
 public:
  explicit UnreadErrors(const WorldManager& manager) noexcept : manager_(manager) {}

  void add(const Error& error) noexcept;
  /// Logs what `add` has held back.
  void flush() noexcept;
  /// Flushes, and holds nothing back from here on.
  void close() noexcept;

  [[nodiscard]] std::uint64_t total() const;

 private:
  void log_held_back() noexcept;

  const WorldManager& manager_;
  mutable std::mutex mutex_;
  std::uint64_t total_ = 0;
  std::uint64_t held_back_ = 0;
  Error latest_;
  TimePoint quiet_until_{};
  bool closed_ = false;
};

}  // namespace manyworld::serving
