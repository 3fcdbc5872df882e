// What the simulator prints about one schedule: its trace, and the promise that it broke.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "core/time.hpp"
#include "manyworld/error.hpp"

namespace manyworld::detail::sim {

/// In a trace, "b2.3" is the third incarnation of rank 2 in world b.
struct Incarnation {
  static constexpr std::uint64_t per_rank = 1000;
  static constexpr std::uint64_t per_world = 10 * per_rank;

  std::uint64_t id = 0;
};

/// Part of a line. It becomes text only if the line is printed.
struct LinePart {
  LinePart(const char* literal) : text(literal) {}
  LinePart(std::string_view view) : text(view) {}
  LinePart(const std::string& string) : text(string) {}
  LinePart(Errc code) : text(manyworld::to_string(code)) {}
  template <std::integral T>
  LinePart(T value) : kind(Kind::number), number(static_cast<std::int64_t>(value)) {}
  LinePart(Duration duration) : kind(Kind::duration), number(duration.count()) {}
  LinePart(Incarnation who) : kind(Kind::incarnation), number(static_cast<std::int64_t>(who.id)) {}
  LinePart(const std::optional<Tag>& tag) : LinePart(tag ? LinePart(*tag) : LinePart("any")) {}

  enum class Kind { text, number, duration, incarnation } kind = Kind::text;
  std::string_view text;
  std::int64_t number = 0;
};

/// The promises of docs/failures.md that the simulator checks.
enum class Promise {
  isolation,
  survivors_carry_on,
  every_operation_ends,
  buffers_are_left_alone,
  no_loss_goes_unseen,
  never_wrong_data,
  healing_is_automatic,
  bounded_memory,
  idle_when_idle,
};

/// The schedule that is being played.
struct Playback {
  std::uint64_t seed = 0;
  bool traced = false;
  /// The simulator's own command, for playing the seed again.
  const char* program = "";
};
inline constinit Playback playback;

void print_trace_line(Incarnation who, std::initializer_list<LinePart> parts);

template <class... Parts>
void trace(Incarnation who, const Parts&... parts) {
  if (playback.traced) [[unlikely]] {
    print_trace_line(who, {LinePart(parts)...});
  }
}

/// Prints the schedule's trace and the broken promise, and exits with status 1. It cannot throw
/// instead, since it is also called from inside the library, which would catch the exception.
[[noreturn]] void violate(Promise promise, std::initializer_list<LinePart> parts);

template <class... Parts>
void require(bool holds, Promise promise, const Parts&... parts) {
  if (!holds) [[unlikely]] {
    violate(promise, {LinePart(parts)...});
  }
}

/// From now on a crash or a sanitizer's finding prints the seed too.
void report_seed_on_crash();

}  // namespace manyworld::detail::sim
