// One seeded schedule of faults and shrinks.
#include "schedule.hpp"

namespace manyworld::detail::sim {
namespace {

using Outcome = Agreement::Outcome;

constexpr std::string_view survivors_finish = "survivors finish";
constexpr std::string_view same_world = "every survivor gets the same world";

class Schedule {
 public:
  Schedule(std::uint64_t seed, Counts& counts, bool trace)
      : random_(seed),
        size_(random_.one_in(32) ? random_.between(6, max_ranks)
                                 : random_.among({2, 3, 3, 3, 4, 5})),
        counts_(counts),
        checks_(counts),
        cluster_(size_, random_, checks_, trace) {}

  void play() {
    const bool only_crashes = random_.one_in(4);
    if (!only_crashes && random_.one_in(8)) min_size_ = random_.between(1, majority());
    checks_.watch(cluster_, min_size_ == majority());
    for (int rank = 0; rank < size_; ++rank) cluster_.dial(cluster_.start(rank));
    if (only_crashes || !random_.one_in(8)) drain();
    if (!only_crashes && random_.one_in(6)) split_a_regroup();
    only_crashes ? play_crashes() : play_everything();
  }

 private:
  enum class Step {
    shrink,
    all_shrink,
    give_up,
    regroup,
    all_regroup,
    stop_collectives,
    leave_original,
    dial,
    crash,
    restart,
    replace,
    freeze,
    wake,
    partition,
    heal,
    watchdogs,
    reset,
  };
  static constexpr int steps = static_cast<int>(Step::reset) + 1;

  [[nodiscard]] int majority() const { return size_ / 2 + 1; }
  [[nodiscard]] ShrinkTerms usual_terms() const { return {RankSet(size_), min_size_}; }
  static bool runs(const Process& process) { return process.alive && !process.frozen; }
  Process& any_process() {
    return cluster_.processes()[random_.index_below(cluster_.processes().size())];
  }
  template <class F>
  void for_each_running(F function) {
    for (Process& each : cluster_.processes()) {
      if (runs(each)) function(each);
    }
  }
  void deliver_some() { cluster_.deliver(random_.below(1 << random_.below(8))); }
  void drain() { require(cluster_.drain(), survivors_finish, "the notes never stop"); }

  void shrink(Process& process, ShrinkTerms terms) {
    const bool again =
        process.joined != nullptr && (process.original == nullptr || random_.one_in(2));
    Member* world = again ? process.joined : process.original;
    if (world != nullptr && !terms.excluded.has(process.rank)) {
      cluster_.shrink(process, *world, std::move(terms));
    }
  }

  /// A minority crashes at any moment, and may restart. Each survivor shrinks twice with no
  /// timeout, and all must get the same two worlds.
  void play_crashes() {
    constexpr std::size_t shrinks = 2;
    const auto call = [&](Process& process) {
      const bool survivor = process.incarnation <= static_cast<std::uint64_t>(size_);
      if (process.called != nullptr || process.results.size() == shrinks) return;
      require(!survivor || process.outcome != Outcome::left_out, same_world, "rank ", process.rank,
              " is left out");
      shrink(process, usual_terms());
    };
    int crashes = size_ - majority();
    if (crashes != 0 && random_.one_in(2)) {
      --crashes;
      for_each_running(call);
      crash_the_first_to_settle();
    }
    for (int step = random_.below(6 * size_); step > 0; --step) {
      Process& process = any_process();
      if (process.alive && crashes != 0 && random_.one_in(size_ + 1)) {
        --crashes;
        cluster_.crash(process);
        if (random_.one_in(3)) cluster_.dial(cluster_.start(process.rank));
      } else if (process.alive) {
        call(process);
      }
      deliver_some();
    }
    for_each_running([](Process& each) { each.deaf_to = 0; });
    for (std::size_t pass = 0; pass <= shrinks; ++pass) {
      for_each_running(call);
      drain();
    }
    const Process* first = nullptr;
    for_each_running([&](const Process& each) {
      if (each.incarnation > static_cast<std::uint64_t>(size_)) {
        return require(each.outcome == Outcome::left_out, "a rank that is left out is told so",
                       "restarted rank ", each.rank, " is not");
      }
      if (first == nullptr) first = &each;
      require(std::ranges::equal(each.results, first->results,
                                 [](const auto& a, const auto& b) { return *a == *b; }),
              same_world, "ranks ", first->rank, " and ", each.rank, " differ");
      require(each.results.size() == shrinks, survivors_finish, "rank ", each.rank, " does not");
    });
  }

  /// Its last notes are lost for some ranks, and late for others.
  void crash_the_first_to_settle() {
    const auto has_settled = [](const Process& each) { return each.agreement.joined() != nullptr; };
    auto& processes = cluster_.processes();
    while (std::ranges::none_of(processes, has_settled) && cluster_.deliver(1) != 0) {
    }
    const auto first = std::ranges::find_if(processes, has_settled);
    if (first == processes.end()) return;
    cluster_.crash(*first);
    for_each_running([&](Process& each) { each.deaf_to = random_.one_in(2) ? first->bit() : 0; });
    deliver_some();
    for_each_running([](Process& each) { each.deaf_to = 0; });
  }

  /// The network splits as the host opens an epoch with a replacement, whose predecessor then
  /// wakes. Random steps would seldom get there.
  void split_a_regroup() {
    Process& old = any_process();
    replace(old);
    old.frozen = true;
    take(Step::watchdogs, old);
    take(Step::dial, old);
    drain();
    take(Step::all_regroup, old);
    while (cluster_.holder(0).gate.epoch() == 0 && cluster_.deliver(1) != 0) {
    }
    cluster_.deliver(random_.below(2 * size_));
    old.frozen = false;
    partition();
    for (const Step step : {Step::dial, Step::all_shrink}) {
      drain();
      take(step, old);
    }
    drain();
  }

  void play_everything() {
    // Each schedule has about half of the kinds of step, so that those meet more often.
    const unsigned kinds = static_cast<unsigned>(random_.below(1 << steps)) | 3U;
    for (int left = random_.between(4, 20); left > 0;) {
      const int step = random_.below(steps);
      if ((kinds >> static_cast<unsigned>(step) & 1U) == 0) continue;
      take(static_cast<Step>(step), any_process());
      deliver_some();
      --left;
    }
    for (Process& each : cluster_.processes()) {
      if (each.alive && (each.replaced || each.original == nullptr)) cluster_.crash(each);
      each.frozen = false;
      each.deaf_to = 0;
    }
    for_each_running([&](Process& each) { cluster_.give_up(each); });
    for_each_running([&](Process& each) { cluster_.stop_collectives(each); });
    drain();
    for_each_running([&](Process& each) {
      if (each.displaced) cluster_.crash(each);
    });
    drain();
    if (min_size_ == majority()) finish_shrinking();
    if (random_.one_in(4)) finish_regrouping();
  }

  void take(Step step, Process& process) {
    switch (step) {
      case Step::all_shrink: {
        ShrinkTerms terms = usual_terms();
        if (random_.one_in(4)) terms.excluded.add(random_.below(size_));
        return for_each_running([&](Process& each) {
          shrink(each, terms);
          cluster_.deliver(random_.below(4));
        });
      }
      case Step::all_regroup:
        return for_each_running([&](Process& each) {
          cluster_.dial(each);
          cluster_.regroup(each);
        });
      case Step::dial:
        return for_each_running([&](Process& each) { cluster_.dial(each); });
      case Step::watchdogs:
        return run_watchdogs();
      case Step::restart:
        if (!cluster_.holder(process.rank).alive) cluster_.dial(cluster_.start(process.rank));
        return;
      case Step::wake:
        process.frozen = false;
        return;
      case Step::heal:
        for (Process& each : cluster_.processes()) each.deaf_to = 0;
        return take(Step::dial, process);
      default:
        if (runs(process)) take_in(process, step);
    }
  }

  void take_in(Process& process, Step step) {
    switch (step) {
      case Step::shrink:
        return shrink(process, usual_terms());
      case Step::give_up:
        return cluster_.give_up(process);
      case Step::regroup:
        return cluster_.regroup(process);
      case Step::stop_collectives:
        return cluster_.stop_collectives(process);
      case Step::leave_original:
        return cluster_.leave_original(process);
      case Step::crash:
        cluster_.crash(process);
        if (random_.one_in(2)) take(Step::restart, process);
        return;
      case Step::replace:
        return replace(process);
      case Step::freeze:
        cluster_.say(process, "FAULT: freezes");
        process.frozen = true;
        return run_watchdogs();
      case Step::partition:
        return partition();
      default:
        return cluster_.reset_a_session(process);
    }
  }

  void run_watchdogs() {
    for_each_running([&](Process& each) { cluster_.run_watchdog(each); });
  }

  /// Between two sides in both directions or in one, or at random between pairs.
  void partition() {
    const auto any_processes = [&] { return static_cast<std::uint64_t>(random_.below(1 << 30)); };
    const std::uint64_t side = any_processes();
    const int kind = random_.below(4);
    for (Process& each : cluster_.processes()) {
      const std::uint64_t across = (side & each.bit()) != 0 ? ~side : (kind == 0 ? 0 : side);
      each.deaf_to = kind == 1 ? side & any_processes() : across;
    }
    run_watchdogs();
  }

  /// Starts another process in its rank while it still runs. Those must stay a minority, since no
  /// protocol could stop a majority that is cut off from going on by itself.
  void replace(Process& process) {
    const auto lingers = [](const Process& each) { return each.alive && each.replaced; };
    if (process.replaced ||
        std::ranges::count_if(cluster_.processes(), lingers) + 1 >= majority()) {
      return;
    }
    cluster_.say(process, "FAULT: is given up and replaced");
    process.frozen = true;
    run_watchdogs();
    cluster_.deliver(random_.below(16));
    cluster_.dial(cluster_.start(process.rank));
    process.frozen = random_.one_in(2);
  }

  /// A rank that gets a world which the others had settled on before shrinks once more, as its
  /// program would after the first collective has failed.
  void finish_shrinking() {
    for (int pass = 0; pass < 3; ++pass) {
      for_each_running([&](Process& each) {
        if (each.called == nullptr) cluster_.shrink(each, *each.original, usual_terms());
      });
      drain();
      if (all_have_finished()) return;
    }
    require(false, survivors_finish, "a majority is left, and gets no world");
  }

  /// Also true if they need not: without a majority, or if the world never formed for all.
  bool all_have_finished() {
    const Lineup* newest = nullptr;
    bool formed = true;
    for_each_running([&](const Process& each) {
      const Lineup* own = each.agreement.latest().get();
      formed = formed && own != nullptr &&
               (newest == nullptr || own->round != 0 || newest->round != 0 || *own == *newest);
      if (own != nullptr && (newest == nullptr || own->round > newest->round)) newest = own;
    });
    if (!formed || newest == nullptr) return true;
    int survivors = 0;
    bool finished = true;
    for_each_running([&](const Process& each) {
      const bool listed = newest->lists(each.rank, each.incarnation);
      survivors += listed ? 1 : 0;
      finished = finished && each.outcome == (listed ? Outcome::settled : Outcome::left_out) &&
                 (!listed || (each.joined != nullptr && *each.joined->lineup == *newest));
    });
    counts_.finished_after_faults += finished && survivors >= majority() ? 1 : 0;
    return finished || survivors < majority();
  }

  /// After a regroup of the whole world, every rank counts again.
  void finish_regrouping() {
    for (int rank = 0; rank < size_; ++rank) take(Step::restart, cluster_.holder(rank));
    drain();
    take(Step::all_regroup, any_process());
    drain();
    for_each_running([&](Process& each) {
      require(each.gate.state() == Gate::State::open, survivors_finish, "the regroup does not end");
    });
    for_each_running([&](Process& each) { shrink(each, usual_terms()); });
    drain();
    for_each_running([&](Process& each) {
      require(each.joined != nullptr && each.joined->lineup->ranks.count() == size_,
              survivors_finish, "a shrink after a regroup lacks a rank");
    });
  }

  Random random_;
  const int size_;
  int min_size_ = majority();
  Counts& counts_;
  Checks checks_;
  Cluster cluster_;
};

}  // namespace

void play_shrinks(std::uint64_t seed, Counts& counts, bool trace) {
  Schedule(seed, counts, trace).play();
}

}  // namespace manyworld::detail::sim
