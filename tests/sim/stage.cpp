// The stage of one schedule: its random numbers, its clock and its trace.
#include "stage.hpp"

#include <algorithm>
#include <bit>
#include <cstdio>

#include "core/text.hpp"

namespace manyworld::detail::sim {
namespace {

constexpr TimePoint start = TimePoint() + 1h;
/// Far more than any schedule needs, unless something spins.
constexpr std::size_t max_jobs = 100'000;

std::string text_of(std::initializer_list<Word> words) {
  std::string text;
  for (const Word& word : words) {
    const auto incarnation = static_cast<std::uint64_t>(word.number);
    if (word.kind == Word::Kind::text) append(text, word.text);
    if (word.kind == Word::Kind::number) append(text, word.number);
    if (word.kind == Word::Kind::duration) append(text, Duration(word.number));
    if (word.kind != Word::Kind::run) continue;
    text += incarnation == 0
                ? "-"
                : cat("r", incarnation / Run::per_rank, ".", incarnation % Run::per_rank);
  }
  return text;
}

}  // namespace

std::uint64_t Random::next() {
  std::uint64_t bits = state_ += 0x9e3779b97f4a7c15U;
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31U);
}

Duration Random::spread(Duration least, Duration most) {
  const auto doublings = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(most / least)));
  const Duration floor = least * (std::int64_t{1} << below(doublings));
  const auto range = static_cast<std::uint64_t>(std::min(floor, most - floor).count());
  return floor + Duration(next() % (range + 1));
}

std::string_view to_string(Promise promise) {
  constexpr std::array names{
      "survivors carry on",   "every operation ends", "no loss goes unseen",     "never wrong data",
      "healing is automatic", "bounded memory",       "next to no CPU when idle"};
  return names.at(static_cast<std::size_t>(promise));
}

void violate(Promise promise, std::initializer_list<Word> words) {
  throw Violation{promise, text_of(words)};
}

Stage::Stage(std::uint64_t seed, Coverage& coverage, std::string* trace)
    : random(seed), coverage_(coverage), trace_(trace), now_(start) {
  jobs_.reserve(2048);
}

void Stage::at(TimePoint time, Actor* actor, Job job) {
  require(jobs_.size() < max_jobs, Promise::idle_when_idle, "something spins");
  enqueue(std::max(time, now_), static_cast<std::uint32_t>(jobs_.size()));
  jobs_.emplace_back(actor, std::move(job));
}

void Stage::enqueue(TimePoint time, std::uint32_t job) {
  agenda_.emplace_back(time, job);
  std::push_heap(agenda_.begin(), agenda_.end(), std::greater());
}

void Stage::wake(Actor& actor) {
  actor.paused = false;
  for (const std::uint32_t job : actor.missed_jobs) {
    enqueue(now_ + random.spread(1us, wake_jitter), job);
  }
  actor.missed_jobs.clear();
}

void Stage::run_for(Duration duration) {
  const TimePoint end = now_ + duration;
  while (!agenda_.empty() && agenda_.front().first <= end) {
    std::pop_heap(agenda_.begin(), agenda_.end(), std::greater());
    const auto [time, index] = agenda_.back();
    agenda_.pop_back();
    now_ = time;
    auto& [actor, job] = jobs_[index];
    if (actor != nullptr && actor->ended) continue;
    if (actor != nullptr && actor->paused) {
      actor->missed_jobs.push_back(index);
    } else {
      std::exchange(job, nullptr)();
    }
  }
  now_ = end;
}

void Stage::write(Run who, std::initializer_list<Word> words) {
  std::array<char, 48> margin{};
  std::snprintf(margin.data(), margin.size(), "%9.3f ms  %-6s",
                std::chrono::duration<double, std::milli>(now_ - start).count(),
                text_of({who}).c_str());
  *trace_ += cat(margin.data(), text_of(words), "\n");
}

}  // namespace manyworld::detail::sim
