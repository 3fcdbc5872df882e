// One loop starts, restarts, strikes and stops the ranks, so all times share one clock.
#include "cli/run.hpp"

#include <algorithm>
#include <csignal>
#include <memory>
#include <system_error>

#include "cli/chronicle.hpp"
#include "cli/environment.hpp"
#include "cli/saboteur.hpp"
#include "core/text.hpp"
#include "process/fleet.hpp"
#include "process/interrupts.hpp"
#include "process/output.hpp"
#include "process/scratch.hpp"
#include "text/format.hpp"

namespace manyworld::cli {
namespace {

using namespace std::chrono_literals;
using detail::cat;
using tools::ExitStatus;
using tools::FaultKind;
using tools::format_duration;
using Clock = std::chrono::steady_clock;

constexpr Duration tick = 10ms;
constexpr Duration first_backoff = 100ms;
constexpr Duration longest_backoff = 5s;
/// A process that lived this long did not fail from being started, so the backoff begins anew.
constexpr Duration steady_life = 10s;

/// As a shell reports it.
int shell_status(ExitStatus status) {
  return status.signal != 0 ? 128 + status.signal : status.code;
}

Duration backoff_after(int failures) {
  return std::min(longest_backoff, first_backoff * (1 << std::min(failures, 16)));
}

class Supervisor {
 public:
  explicit Supervisor(const RunOptions& options)
      : options_(options),
        chronicle_(options),
        ranks_(static_cast<std::size_t>(options.ranks)),
        fleet_(
            [this](int rank, auto stream, const std::string& line) { print(rank, stream, line); }) {
    if (!options.master_port) free_port_.emplace();
    port_ = free_port_ ? free_port_->number() : options.master_port.value_or(0);
    if (options.chaos) saboteur_.emplace(*options.chaos, options.warmup, options.duration);
  }

  int run() {
    chronicle_.tell(
        cat("starting ", tools::count_of(ranks_.size(), "rank"),
            " with MASTER_ADDR=", options_.master_addr, " MASTER_PORT=", port_,
            options_.chaos ? cat(", and faults from --seed ", options_.chaos->seed) : ""));
    for (int rank = 0; rank < options_.ranks && !stopping_; ++rank) {
      start(rank);
      check_signals();
    }
    if (saboteur_ && !stopping_ && options_.warmup > 0s) {
      chronicle_.tell(
          cat("the faults begin once the ranks have connected, or after ", options_.warmup));
    }
    if (saboteur_ && !stopping_) warn_of_faults_that_cannot_fit();
    while (!fleet_.empty() || (!stopping_ && any_awaits_restart())) step();

    const bool passed = chronicle_.conclude();
    check_signals();
    if (interrupt_ != 0) throw tools::Interrupted(interrupt_);
    return status_ == 0 && !passed ? EXIT_FAILURE : status_;
  }

 private:
  struct Rank {
    int starts = 0;
    int failures_in_a_row = 0;
    Clock::time_point started_at{};
    /// Set from the kill that this process sends, or else from the rank's end.
    std::optional<Clock::time_point> restart_at;
    std::optional<Clock::time_point> thaw_at;
  };

  Rank& state(int rank) { return ranks_.at(static_cast<std::size_t>(rank)); }
  [[nodiscard]] std::string name(int rank) const {
    return cat("rank ", options_.global_rank(rank));
  }

  [[nodiscard]] bool any_awaits_restart() const {
    return std::ranges::any_of(ranks_,
                               [](const Rank& rank) { return rank.restart_at.has_value(); });
  }

  void print(int rank, tools::Fleet::Stream stream, const std::string& line) const {
    const auto write = stream == tools::Fleet::Stream::output ? tools::say : tools::remark;
    write(cat("[", name(rank), "] ", line));
  }

  void warn_of_faults_that_cannot_fit() const {
    if (!options_.chaos || !options_.duration) return;
    for (const FaultKind kind : options_.chaos->kinds) {
      const bool kill = kind == FaultKind::kill;
      if ((kill ? options_.chaos->down_for : options_.chaos->freeze_for) < *options_.duration)
        continue;
      chronicle_.tell(cat("no ", to_string(kind), " fits into --duration; shorten ",
                          kill ? "--down-for" : "--freeze-for"));
    }
  }

  void step() {
    const std::map<int, ExitStatus> ended = fleet_.poll(tick);
    check_signals();
    chronicle_.listen();
    for (const auto& [rank, status] : ended) note_end(rank, status);
    chronicle_.review();

    const Clock::time_point now = Clock::now();
    if (stopping_) {
      if (now >= kill_at_)
        kill_all(
            cat("killing the ranks that did not stop within ", format_duration(options_.grace)));
      return;
    }
    for (int rank = 0; rank < options_.ranks && !stopping_; ++rank) undo_if_due(rank, now);
    const Duration elapsed = chronicle_.elapsed();
    // The last fault gets its time to heal.
    if (options_.duration && elapsed >= *options_.duration && !chronicle_.fault_is_open()) {
      stop(SIGTERM, "--duration has passed");
    } else if (saboteur_ && !stopping_) {
      const std::optional<tools::Fault> fault =
          saboteur_->take_due(elapsed, chronicle_.all_connected(), !chronicle_.fault_is_open());
      if (fault) strike(*fault);
    }
  }

  void check_signals() {
    try {
      interrupts_.check();
    } catch (const tools::Interrupted& interrupted) {
      const int signal = interrupted.signal();
      if (interrupt_ == 0) {
        interrupt_ = signal;
        interrupted_at_ = Clock::now();
        stop(signal == SIGPIPE ? SIGTERM : signal, cat("got signal ", signal));
      } else if (signal != SIGPIPE && Clock::now() - interrupted_at_ > 100ms) {
        // Sooner than that it is one request, which `timeout` or a wrapper has passed on twice.
        kill_all("killing the ranks at once");
      }
    }
  }

  void start(int rank) {
    Rank& one = state(rank);
    tools::ChildOptions child{.argv = options_.program,
                              .environment = environment_of(options_, port_, rank, one.starts),
                              .capture = tools::Capture::separately,
                              .whole_group = true};
    chronicle_.prepare(rank, child.environment);
    one.restart_at.reset();
    one.started_at = Clock::now();
    try {
      tools::Child& process = fleet_.add(rank, tools::Child(child));
      process.close_input();
      chronicle_.started(rank, process.pid(), one.started_at);
      chronicle_.tell(
          cat(name(rank), one.starts++ == 0 ? " is" : " is restarted as", " pid ", process.pid()));
    } catch (const std::system_error& error) {
      const bool script = options_.program.front().ends_with(".py");
      status_ = error.code() == std::errc::no_such_file_or_directory ? 127 : 126;
      stop(SIGTERM, cat(error.what(), script ? " (put `python` before a script)" : ""));
    }
  }

  void undo_if_due(int rank, Clock::time_point now) {
    Rank& one = state(rank);
    tools::Child* process = fleet_.find(rank);
    if (process == nullptr && one.restart_at && now >= *one.restart_at) start(rank);
    if (process != nullptr && one.thaw_at && now >= *one.thaw_at) {
      one.thaw_at.reset();
      chronicle_.thawed(rank);
      process->signal(SIGCONT);
      chronicle_.tell(name(rank) + " is thawed");
    }
  }

  void strike(const tools::Fault& fault) {
    tools::Child* process = fleet_.find(fault.rank);
    if (process == nullptr || process->wait_for(0s)) {
      return chronicle_.tell(
          cat("skipping a ", to_string(fault.kind), ": ", name(fault.rank), " is not running"));
    }
    chronicle_.struck(fault);
    process->signal(signal_of(fault.kind));
    Rank& one = state(fault.rank);
    (fault.kind == FaultKind::kill ? one.restart_at : one.thaw_at) =
        Clock::now() + (fault.restart_at - fault.strike_at);
  }

  void note_end(int rank, ExitStatus status) {
    Rank& one = state(rank);
    one.thaw_at.reset();
    const bool expected = stopping_ || one.restart_at || status.success();
    if (!expected) {
      chronicle_.failed(rank, status);
      note_failure(rank, status);
    } else if (!stopping_ && !one.restart_at) {
      chronicle_.tell(name(rank) + " has finished");
    } else if (stopping_ && crashed_on_the_way_out(status)) {
      chronicle_.failed(rank, status);
      chronicle_.tell(cat(name(rank), " ", to_string(status), " while it was stopping"));
      if (status_ == 0) status_ = shell_status(status);
    }
    chronicle_.ended(rank, status, one.restart_at.has_value());
  }

  /// Programs answer a signal to stop with all sorts of statuses, but never with these signals.
  static bool crashed_on_the_way_out(ExitStatus status) {
    return status.signal == SIGSEGV || status.signal == SIGBUS || status.signal == SIGILL ||
           status.signal == SIGFPE;
  }

  void note_failure(int rank, ExitStatus status) {
    Rank& one = state(rank);
    const std::string what = cat(name(rank), " ", to_string(status));
    if (Clock::now() - one.started_at >= steady_life) one.failures_in_a_row = 0;
    if (options_.restart && one.failures_in_a_row < options_.max_restarts) {
      const Duration backoff = backoff_after(one.failures_in_a_row++);
      one.restart_at = Clock::now() + backoff;
      return chronicle_.tell(cat(what, "; restarting it in ", format_duration(backoff)));
    }
    if (status_ == 0) status_ = shell_status(status);
    const std::string why =
        options_.restart
            ? cat(what, " after ",
                  tools::count_of(static_cast<std::uint64_t>(options_.max_restarts), "restart"),
                  " in a row")
            : what;
    if (options_.keep_going) return chronicle_.tell(why + "; the others go on");
    stop(SIGTERM,
         why + (options_.restart || fleet_.empty() ? "" : " (see --restart and --keep-going)"));
  }

  void stop(int signal, const std::string& why) {
    chronicle_.tell(why + (fleet_.empty() || stopping_ ? "" : "; stopping the ranks"));
    if (std::exchange(stopping_, true)) return;
    chronicle_.close();
    kill_at_ = Clock::now() + options_.grace;
    fleet_.signal_all(signal);
    fleet_.thaw_all();
  }

  void kill_all(const std::string& why) {
    kill_at_ = Clock::time_point::max();
    if (!fleet_.empty()) chronicle_.tell(why);
    fleet_.signal_all(SIGKILL);
  }

  const RunOptions& options_;
  tools::Interrupts interrupts_;
  Chronicle chronicle_;
  std::optional<tools::Port> free_port_;
  int port_ = 0;
  std::optional<Saboteur> saboteur_;
  std::vector<Rank> ranks_;
  tools::Fleet fleet_;

  bool stopping_ = false;
  Clock::time_point kill_at_{};
  /// The first signal that came, and when.
  int interrupt_ = 0;
  Clock::time_point interrupted_at_{};
  /// That of the first rank to fail for good.
  int status_ = 0;
};

}  // namespace

int run(const RunOptions& options) { return Supervisor(options).run(); }

}  // namespace manyworld::cli
