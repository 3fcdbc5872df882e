// How the program learns of sends that failed while nobody was waiting for them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "core/log.hpp"
#include "core/time.hpp"

namespace manyworld::detail {

struct Context;

/// Makes sure that no send to one rank fails unseen. One that nobody waits for is counted and
/// logged. One that fails while this member is leaving makes the leave fail. Under the slot's lock.
class LostSends {
 public:
  LostSends(const Context& context, int rank) : context_(context), rank_(rank) {}

  /// A send that a session had admitted has failed. `dropped` says that its Work is gone.
  void on_failed(const Error& error, bool dropped);
  /// The Work of a send that had failed was dropped unread.
  void on_unread(const Error& error);
  [[nodiscard]] std::uint64_t total() const noexcept { return total_; }

  /// Many losses share a line of the log. The first is due at once, and later ones at intervals
  /// that grow from a second to a minute. `never` if there is nothing to say.
  [[nodiscard]] TimePoint log_due() const noexcept { return unlogged_ == 0 ? never : quiet_until_; }
  void write_log();
  /// The rank is back: writes what is due, and starts the intervals anew.
  void on_new_session();

  /// `unsent` sends have failed with a loss, and the program holds their Works unread.
  void begin_leaving(std::size_t unsent);
  /// Gives the reason for what is cut off, unless there is one already.
  void blame(const std::string& why);
  /// Something other than a send was cut off, as `what` says.
  void on_rest_cut_off(std::string what, const std::string& why);
  /// What the rank has missed since `begin_leaving`, and why. Empty if it has missed nothing.
  [[nodiscard]] std::string cut_off() const;

 private:
  static constexpr Duration shortest_interval = std::chrono::seconds(1);

  const Context& context_;
  const int rank_;
  std::uint64_t total_ = 0;

  std::uint64_t unlogged_ = 0;
  std::string first_unlogged_cause_;
  TimePoint quiet_until_{};
  Duration interval_ = shortest_interval;

  bool leaving_ = false;
  std::size_t sends_cut_off_ = 0;
  std::string rest_cut_off_;
  std::string why_cut_off_;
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
