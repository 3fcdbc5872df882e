// The ids, times and errors that the leader and the replicas share.
#pragma once

#include <chrono>
#include <cstdint>
#include <new>
#include <optional>
#include <random>
#include <string>
#include <string_view>

#include "manyworld/error.hpp"

namespace manyworld::serving {

/// Of a request, an attempt at one, a conversation, its state, or a replica for the length of its
/// session. Never zero.
using Id = std::uint64_t;

/// What a replica tells a leader about itself.
struct ReplicaTraits {
  std::size_t stage = 0;
  std::string model{};
  std::string version{};
  /// The requests that it works on at once: its `max_batch` or its `concurrency`.
  std::size_t parallel = 1;
  /// Those begin and end one by one, so one that hangs does not stop the others.
  bool concurrent = false;
  bool resumable = false;
  std::size_t max_conversations = 1;
};

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;
inline constexpr TimePoint never = TimePoint::max();

/// For leaving a world whose unfinished sends nobody needs.
inline constexpr Duration brief_leave = std::chrono::seconds(1);

inline Id random_id() {
  std::random_device source;
  return std::uniform_int_distribution<Id>(1)(source);
}

inline TimePoint after(TimePoint start, std::optional<Duration> timeout) {
  return timeout && *timeout < never - start ? start + *timeout : never;
}

inline std::string in_milliseconds(Duration duration) {
  return std::to_string(std::chrono::round<std::chrono::milliseconds>(duration).count()) + " ms";
}

/// What the cause of a step's failure starts with, if the step itself never ran.
inline constexpr std::string_view in_a_replay = "while replaying the conversation: ";

/// Such as `the model "smol"`, for an error's text.
inline std::string describe_model(const std::string& model) {
  return model.empty() ? "the unnamed model" : "the model \"" + model + '"';
}

/// The text of the exception that is being handled.
inline std::string describe_thrown() {
  try {
    throw;
  } catch (const std::exception& thrown) {
    return thrown.what();
  } catch (...) {
    return "it threw something that is not a std::exception";
  }
}

/// It has no cause if there is no memory for one.
inline Error make_error(Errc code, std::string_view cause) noexcept {
  try {
    return {.code = code, .cause = std::string(cause)};
  } catch (const std::bad_alloc&) {
    return {.code = code};
  }
}

}  // namespace manyworld::serving
