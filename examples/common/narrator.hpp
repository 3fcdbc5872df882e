// Narrator: prints what one process of a demo sees, and decides when that process is done.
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

/// The number in the lines and tensors of a world's rank. In `multi_world` every sender is rank 1
/// of its own world, and goes by that world's number.
int number_of(Program program, const std::string& world, int rank);

/// Thread-safe. Tell it about each rank from one thread, in the order that the library gives.
class Narrator {
 public:
  explicit Narrator(const Options& options);

  void sending(const mw::World& world) const;
  void sent(const mw::World& world) const;
  void received(const mw::Message& message);
  /// Says that the rank is reconnected, if this session is new and not its first.
  void connected(const mw::Peer& peer);

  /// Returns true for the end of a session, which it reports once: that can heal, so carry on.
  /// After any other error, stop; unless it is this process's own leaving, `watch` throws it.
  bool failed(const mw::Error& error);

  /// Blocks until `--duration` has passed, saying meanwhile why a world waits for somebody.
  /// Throws mw::Exception as soon as there is an error that waiting cannot cure.
  void watch(std::span<const mw::World> worlds);

 private:
  using Clock = std::chrono::steady_clock;

  struct Session {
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
  std::map<std::pair<std::string, int>, Session> sessions_;
};

}  // namespace demo
