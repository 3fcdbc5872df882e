// The stage of one schedule: its random numbers, its clock and its trace.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/time.hpp"
#include "coverage.hpp"

namespace manyworld::detail::sim {

using namespace std::chrono_literals;

/// SplitMix64. The standard distributions differ between libraries, and a seed must mean the same
/// everywhere.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) { state_ = next(); }

  int below(int limit) { return static_cast<int>(next() % static_cast<std::uint64_t>(limit)); }
  int between(int least, int most) { return least + below(most - least + 1); }
  bool one_in(int times) { return below(times) == 0; }
  /// Each doubling is about as likely as any other, so that both races and timeouts are common.
  Duration spread(Duration least, Duration most);
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }
  /// Null if there are none.
  template <class T>
  T* among(const std::vector<T*>& choices) {
    return choices.empty() ? nullptr : choices[next() % choices.size()];
  }

 private:
  std::uint64_t next();

  std::uint64_t state_;
};

/// An incarnation. In a trace, "r2.3" is the third run of rank 2.
struct Run {
  static constexpr std::uint64_t per_rank = 1000;

  std::uint64_t incarnation = 0;
};

/// Part of a line, which becomes text only if the line is written.
struct Word {
  Word(const char* literal) : text(literal) {}
  Word(std::string_view view) : text(view) {}
  template <std::integral T>
  Word(T value) : kind(Kind::number), number(static_cast<std::int64_t>(value)) {}
  Word(Duration duration) : kind(Kind::duration), number(duration.count()) {}
  Word(Run run) : kind(Kind::run), number(static_cast<std::int64_t>(run.incarnation)) {}
  Word(const std::optional<Tag>& filter) : Word(filter ? Word(*filter) : Word("any")) {}

  enum class Kind { text, number, duration, run } kind = Kind::text;
  std::string_view text;
  std::int64_t number = 0;
};

/// The promises of docs/failures.md that the cores bear on.
enum class Promise {
  survivors_carry_on,
  every_operation_ends,
  no_loss_goes_unseen,
  never_wrong_data,
  healing_is_automatic,
  bounded_memory,
  idle_when_idle,
};

std::string_view to_string(Promise promise);

/// Thrown when a promise is broken.
struct Violation {
  Promise promise;
  std::string text;
};

[[noreturn]] void violate(Promise promise, std::initializer_list<Word> words);

template <class... Parts>
void require(bool holds, Promise promise, const Parts&... parts) {
  if (!holds) [[unlikely]] {
    violate(promise, {Word(parts)...});
  }
}

/// A process, as the clock sees it. Its jobs wait while it is paused, and vanish when it ends.
struct Actor {
  bool paused = false;
  bool ended = false;
  std::vector<std::uint32_t> missed_jobs;
};

class Stage {
 public:
  using Job = std::function<void()>;

  /// The most that a job is put off by, beyond a pause, to shuffle those that the pause held up.
  static constexpr Duration wake_jitter = 200us;

  /// `trace` is null unless one is wanted.
  Stage(std::uint64_t seed, Coverage& coverage, std::string* trace);

  [[nodiscard]] TimePoint now() const noexcept { return now_; }
  /// `actor` is null for what happens outside any process.
  void at(TimePoint time, Actor* actor, Job job);
  void after(Duration delay, Actor* actor, Job job) { at(now_ + delay, actor, std::move(job)); }
  void wake(Actor& actor);
  void run_for(Duration duration);

  void count(Seen seen, bool happened = true) { coverage_[seen] += happened ? 1 : 0; }
  template <class... Parts>
  void log(Run who, const Parts&... parts) {
    if (trace_ != nullptr) [[unlikely]] {
      write(who, {Word(parts)...});
    }
  }

  Random random;

 private:
  void enqueue(TimePoint time, std::uint32_t job);
  void write(Run who, std::initializer_list<Word> words);

  Coverage& coverage_;
  std::string* trace_;
  TimePoint now_;
  std::vector<std::pair<Actor*, Job>> jobs_;
  /// A heap of times and indices into `jobs_`.
  std::vector<std::pair<TimePoint, std::uint32_t>> agenda_;
};

}  // namespace manyworld::detail::sim
