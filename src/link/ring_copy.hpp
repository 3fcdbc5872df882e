// How bytes are copied into and out of a ring, which another core is working on.
#pragma once

#include <algorithm>
#include <cstddef>

#include "manyworld/fwd.hpp"

namespace manyworld::detail {

enum class Stores {
  cached,
  streaming,  ///< Straight to memory. They are all visible before any later store.
};

/// As memcpy, which at these sizes picks a string instruction that is slow on lines in another
/// core's cache.
void copy_lines(std::byte* to, const std::byte* from, std::size_t size, Stores stores) noexcept;

/// Pure core: picks the stores for a writer's full records.
///
/// Between cores that share a cache, cached stores are twice as fast as streaming ones. Between
/// chiplets or sockets they are several times slower. The scheduler can move either process at any
/// time, and a virtual machine hides the topology, so the two are timed against each other now and
/// then.
class StoreChoice {
 public:
  static constexpr unsigned period = 128;

  struct Pick {
    Stores stores;
    /// The copy's time is to be given to `took`.
    bool timed;
  };

  Pick next() noexcept {
    turn_ = (turn_ + 1) % period;
    if (turn_ == cached_turn) return {Stores::cached, true};
    if (turn_ == cached_turn + 1) return {Stores::streaming, true};
    return {votes_ >= 2 ? Stores::streaming : Stores::cached, false};
  }

  void took(Duration time) noexcept {
    if (turn_ == cached_turn) {
      cached_time_ = time;
    } else {
      // Streaming stores slow the reader down, so they must win by a margin. It is small, since
      // both times include reading the source: on Zen 5, cached stores take 0.5 to 1 times as long
      // within a chiplet, and from 1.2 times between two. An interrupt can spoil one trial, so it
      // takes more than one to change the choice.
      votes_ = std::clamp(votes_ + (5 * cached_time_ > 6 * time ? 1 : -1), 0, 3);
    }
  }

 private:
  static constexpr unsigned cached_turn = period - 2;

  unsigned turn_ = 0;
  int votes_ = 0;
  Duration cached_time_{};
};

}  // namespace manyworld::detail
