// LinePrinter: prints what one process of a demo sees, and decides when that process is done.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "common/options.hpp"
#include "manyworld/manyworld.hpp"

namespace demo {

/// The number by which the demo's lines and tensors refer to a rank. In `multi_world` every sender
/// is rank 1 of its own world, so the sender of worldN is called rank N.
int number_of(Program program, const std::string& world, int rank);

/// Thread-safe. Report each rank from one thread, in the order that the library gives.
class LinePrinter {
 public:
  explicit LinePrinter(const Options& options);

  void sending(const mw::World& world) const;
  void sent(const mw::World& world) const;
  void received(const mw::Message& message);
  /// Says that the rank is reconnected, if this session is new and not its first.
  void connected(const mw::Peer& peer);

  /// If the error is the end of a session, prints that once and returns true: the rank may come
  /// back, so the caller goes on. Otherwise it returns false, and the caller stops.
  /// `run_until_done` then throws the error, unless it is the `closed` that comes when this process
  /// leaves.
  bool failed(const mw::Error& error);

  /// Blocks until `--duration` has passed, saying meanwhile why a world waits for somebody.
  /// Throws mw::Exception as soon as there is an error that waiting cannot cure.
  void run_until_done(std::span<const mw::World> worlds);

 private:
  using Clock = std::chrono::steady_clock;

  struct PeerState {
    mw::Peer peer;
    bool ended = false;
  };

  /// "Rank N", and " in worldN" or nothing.
  [[nodiscard]] std::string who(const std::string& world, int rank) const;
  [[nodiscard]] std::string where(const std::string& world) const;

  Program program_;
  std::optional<Clock::time_point> deadline_;

  std::mutex mutex_;
  std::condition_variable has_fatal_;
  std::optional<mw::Error> fatal_;
  /// The latest session with each world's ranks.
  std::map<std::pair<std::string, int>, PeerState> peers_;
};

}  // namespace demo
