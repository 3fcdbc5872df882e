// What the log says about sends that failed while nobody was waiting for them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "core/log.hpp"
#include "core/time.hpp"

namespace manyworld::detail {

/// Gathers one rank's lost sends into few lines: the first is due at once, and later ones at
/// intervals that grow from a second to a minute. Under the slot's lock.
class LostSendSummary {
 public:
  void add(const Error& error) {
    if (count_++ == 0) first_cause_ = error.cause;
  }
  /// `never` if there is nothing to say.
  [[nodiscard]] TimePoint due() const noexcept { return count_ == 0 ? never : quiet_until_; }
  /// The line about those added since the last one, if there are any.
  std::optional<std::string> take_line(int rank, TimePoint now);

 private:
  std::uint64_t count_ = 0;
  std::string first_cause_;
  TimePoint quiet_until_{};
  Duration interval_ = std::chrono::seconds(1);
};

/// Logs the first refusal in a world that the program did not read. A program that makes one
/// usually makes it in a loop.
class UnreadRefusalWarning {
 public:
  explicit UnreadRefusalWarning(std::shared_ptr<Log> log) : log_(std::move(log)) {}

  void write(const Error& error);

 private:
  std::shared_ptr<Log> log_;
  std::atomic<bool> written_{false};
};

}  // namespace manyworld::detail
