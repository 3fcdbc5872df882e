// The random numbers of a schedule.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include "core/time.hpp"

namespace manyworld::detail::sim {

using namespace std::chrono_literals;

/// SplitMix64. The standard distributions differ between libraries, and a seed must mean the same
/// everywhere.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) { state_ = next(); }

  int below(int limit) { return static_cast<int>(index_below(static_cast<std::size_t>(limit))); }
  std::size_t index_below(std::size_t limit) { return (next() >> 32U) * limit >> 32U; }
  int between(int least, int most) { return least + below(most - least + 1); }
  bool one_in(int times) { return below(times) == 0; }

  /// Each doubling is about as likely as any other, so that both races and timeouts are common.
  Duration spread(Duration least, Duration most) {
    const auto ratio = static_cast<std::uint64_t>(most / least);
    const Duration floor = least * (1 << below(static_cast<int>(std::bit_width(ratio))));
    const auto range = static_cast<std::size_t>(std::min(floor, most - floor).count());
    return floor + Duration(index_below(range + 1));
  }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[index_below(choices.size())];
  }
  /// Null if there are none.
  template <class T>
  T* among(const std::vector<T*>& choices) {
    return choices.empty() ? nullptr : choices[index_below(choices.size())];
  }

 private:
  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9e3779b97f4a7c15U;
    bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
    return bits ^ (bits >> 31U);
  }

  std::uint64_t state_;
};

}  // namespace manyworld::detail::sim
