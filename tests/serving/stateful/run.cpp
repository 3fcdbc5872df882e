// The scenarios: faults, a rolling upgrade, and a rolling replacement of the leaders.
#include "serving/stateful/run.hpp"

#include <iomanip>
#include <iostream>

namespace manyworld::stateful {
namespace {

/// A leak of 64 bytes for each job of a full run would pass the first.
constexpr std::int64_t max_heap_growth_bytes = 1'000'000;
constexpr std::int64_t max_resident_growth_bytes = 32'000'000;

void await(const std::function<bool()>& condition, const std::string& otherwise) {
  for (const Clock::time_point deadline = Clock::now() + patience; !condition();) {
    require(Clock::now() < deadline, otherwise);
    std::this_thread::sleep_for(1ms);
  }
}

/// Prints both, and returns whether the memory is flat.
bool compare(const std::string& name, const Usage& warm, const Usage& last) {
  std::cout << "  " << std::left << std::setw(28) << name << "heap " << warm.heap_bytes / 1024
            << " -> " << last.heap_bytes / 1024 << " KiB, resident " << warm.resident_bytes / 1024
            << " -> " << last.resident_bytes / 1024 << " KiB\n";
  // A sanitizer has a heap of its own, and holds on to what is freed.
  return MANYWORLD_SANITIZED ||
         (last.heap_bytes - warm.heap_bytes <= max_heap_growth_bytes &&
          last.resident_bytes - warm.resident_bytes <= max_resident_growth_bytes);
}

}  // namespace

Run::Run(const Options& options) : options_(options) {
  pools_.push_back(make_pool("127.0.0.1:0"));
  if (options.scenario == "leaders") pools_.push_back(make_pool("127.0.0.1:0"));
  // In this order an upgrade always leaves one version with both stages.
  places_.push_back({streaming_model, 0, {"batches", "plain", "async", "generator"}});
  places_.push_back({streaming_model, 1, {"generator", "async"}});
  places_.push_back({batching_model, 0, {"batches", "async"}});
  places_.push_back({batching_model, 1, {"async", "batches", "plain"}});
  places_.push_back({streaming_model, 0, {"async"}, true});
  places_.push_back({streaming_model, 1, {"generator"}, true});
  places_.push_back({streaming_model, 1, {"async"}, true});
  places_.push_back({batching_model, 0, {"plain"}, true});
  places_.push_back({batching_model, 1, {"batches"}, true});
}

std::shared_ptr<Pool> Run::make_pool(const std::string& address) const {
  // Faults come so fast that a sound request could meet the usual three.
  return std::make_shared<Pool>(PoolOptions{.address = address,
                                            .stages = stages,
                                            .max_attempts = 10,
                                            .world = options_.world(),
                                            .manager = {.log_level = LogLevel::off}});
}

void Run::go() {
  for (Place& place : places_) fill(place);
  for (const Place& place : places_) await_membership(place, true);
  callers_.emplace(options_, pools_);
  const Clock::time_point start = Clock::now();
  if (options_.scenario == "faults") strike_with_faults();
  if (options_.scenario == "upgrade") upgrade();
  if (options_.scenario == "leaders") replace_leaders();
  settle(jobs_);
  for (const auto& pool : pools_) add_totals(*pool);
  report(Clock::now() - start);
  if (options_.has_faults()) {
    report_memory();
    require(totals_["retries"] != 0 && totals_["replays"] != 0, "no fault hit a request");
  } else {
    require(totals_["retries"] == 0 && totals_["replicas lost"] == 0, "a request ran twice");
  }
  for (Place& place : places_) place.member->drain();
}

std::optional<Member> Run::fill(Place& place) {
  Role role{place.model, place.stage, place.modes[place.starts++ % place.modes.size()], version_};
  role.name = role.model + '-' + std::to_string(role.stage) + '-' + role.mode + '-' +
              (place.survives ? "v" + version_ : std::to_string(place.starts));
  for (const auto& pool : pools_) role.leaders.push_back(pool->address());
  return std::exchange(place.member, Member(options_, std::move(role)));
}

void Run::await_membership(const Place& place, bool member) const {
  const std::string& name = place.member->role().name;
  for (const auto& pool : pools_) {
    const auto holds = [&] {
      return (std::ranges::count(pool->status().replicas, name, &ReplicaStatus::name) != 0) ==
             member;
    };
    await(holds, name + (member ? " did not join" : " was not seen to be lost"));
  }
}

void Run::enter_part(int part, int parts) {
  const auto halves = [&](std::int64_t count) {
    return static_cast<int>(count * jobs_ / parts / 2);
  };
  callers_->release(halves(2 * part + 2));
  callers_->await_started(halves(2 * part + 1));
}

void Run::settle(int jobs) {
  callers_->release(jobs);
  callers_->await_ended(jobs);
  for (const auto& pool : pools_) {
    const auto is_idle = [&] {
      const PoolStatus status = pool->status();
      return status.queued + status.in_flight + status.conversations == 0 &&
             std::ranges::all_of(status.replicas, [](const ReplicaStatus& replica) {
               return replica.load + replica.conversations == 0;
             });
    };
    await(is_idle, "a leader still counts requests or conversations");
  }
  for (Place& place : places_) {
    await([&] { return place.member->usage().objects == 0; },
          place.member->role().name + " still has states or generators");
  }
}

void Run::strike_with_faults() {
  const int warm_up = options_.faults / 5;
  for (int fault = 0; fault < options_.faults; ++fault) {
    if (fault == warm_up) {
      settle(static_cast<int>(std::int64_t{jobs_} * fault / options_.faults));
      for (Place& place : places_) place.warm = place.member->usage();
      warm_ = own_usage();
    }
    const int kind = fault % 3;
    Place* victim = nullptr;
    while (victim == nullptr || (victim->survives && kind != 1)) {
      victim = &places_[random_() % places_.size()];
    }
    await_membership(*victim, true);
    enter_part(fault, options_.faults);
    strike(*victim, kind);
  }
}

void Run::strike(Place& place, int kind) {
  if (kind == 0) {
    ++place.kills;
    place.member->kill();
    fill(place);
  } else if (kind == 1) {
    ++place.freezes;
    place.member->freeze();
    await_membership(place, false);
    // It still has states and generators that have moved on elsewhere.
    place.member->thaw();
  } else {
    ++place.drains;
    place.member->drain();
    fill(place);
  }
}

void Run::upgrade() {
  version_ = "2";
  int part = 0;
  for (Place& place : places_) {
    std::optional<Member> old = fill(place);
    await_membership(place, true);
    enter_part(part++, static_cast<int>(places_.size()) + 1);
    ++place.drains;
    old->drain();
  }
  settle(jobs_);
  Callers::Tally tally = callers_->tally();
  require(tally["steps on version 1"] != 0 && tally["steps on version 2"] != 0,
          "the load missed a version");
}

void Run::replace_leaders() {
  for (std::size_t old = 0; old < pools_.size(); ++old) {
    enter_part(static_cast<int>(old), 3);
    Pool& pool = *pools_[old];
    const std::string address = pool.address();
    pool.drain({.timeout = patience}).wait().value();
    callers_->set_pools({pools_[1 - old]});
    add_totals(pool);
    pool.close().value();
    ++totals_["leaders replaced"];

    pools_[old] = make_pool(address);
    for (const Place& place : places_) await_membership(place, true);
    callers_->set_pools(pools_);
  }
}

void Run::add_totals(const Pool& pool) {
  const PoolStatus status = pool.status();
  totals_["retries"] += static_cast<std::int64_t>(status.retries);
  totals_["replays"] += static_cast<std::int64_t>(status.replays);
  totals_["replicas lost"] += static_cast<std::int64_t>(status.replicas_lost);
}

void Run::report(Duration took) {
  std::cout << options_.conversations << " conversations and " << options_.streams << " streams in "
            << std::chrono::duration<double>(took).count() << " s, with every result right\n";
  for (const Callers::Tally& tally : {callers_->tally(), totals_}) {
    for (const auto& [what, count] : tally) std::cout << "  " << what << ": " << count << '\n';
  }
  std::cout << "The replicas at the end, and the faults in their places\n";
  for (Place& place : places_) {
    std::cout << "  " << std::left << std::setw(28) << place.member->role().name << place.kills
              << " kills, " << place.freezes << " freezes, " << place.drains << " drains; "
              << place.member->usage().requests << " requests since its start\n";
  }
}

void Run::report_memory() {
  std::cout << "Memory at rest, after a fifth of the run and at its end\n";
  bool flat = compare("the leader", warm_, own_usage());
  for (Place& place : places_) {
    if (place.survives)
      flat &= compare(place.member->role().name, place.warm, place.member->usage());
  }
  require(flat, "memory has grown");
}

}  // namespace manyworld::stateful
