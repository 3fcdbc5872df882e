// One loop starts, restarts and stops the ranks and injects the faults, so all share one clock.
#include "cli/run.hpp"

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <system_error>

#include "cli/environment.hpp"
#include "cli/event_collector.hpp"
#include "cli/fault_injector.hpp"
#include "cli/output_queue.hpp"
#include "cli/suspension.hpp"
#include "core/text.hpp"
#include "process/interrupts.hpp"
#include "process/process_set.hpp"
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
/// If a rank ran this long before it failed, its restart delay goes back to `first_backoff`.
constexpr Duration steady_uptime = 10s;

/// The exit status as a shell reports it.
int shell_status(ExitStatus status) {
  return status.signal != 0 ? 128 + status.signal : status.code;
}

Duration backoff_after(int failures) {
  return std::min(longest_backoff, first_backoff * (1 << std::min(failures, 16)));
}

/// What to do about a program that could not be started, or nothing.
std::string hint_for(std::error_code error, const std::string& program) {
  if (error == std::errc::too_many_files_open) return " (each rank takes 4; raise `ulimit -n`)";
  const bool missing = error == std::errc::no_such_file_or_directory;
  if (!missing && error != std::errc::permission_denied) return "";
  std::error_code ignored;
  const bool exists = std::filesystem::is_regular_file(program, ignored);
  const bool is_path = program.find('/') != std::string::npos;
  if (missing && exists && is_path) {
    return " (it exists, but its interpreter does not; check its #! line and its line ends)";
  }
  if (program.ends_with(".py")) return " (put `python` before a script)";
  return exists && !is_path ? " (put ./ before a program in this folder)" : "";
}

/// If rank 0 found the port taken, the other ranks would meanwhile have dialled whatever holds it.
void require_free_port(const RunOptions& options) {
  if (options.node_rank != 0 || !options.master_port) return;
  if (!tools::port_is_taken(options.master_addr, *options.master_port)) return;
  throw std::runtime_error(cat("port ", *options.master_port, " of ", options.master_addr,
                               " is in use, perhaps by another job; choose another with "
                               "--master-port or MASTER_PORT, or stop what holds it"));
}

class Supervisor {
 public:
  explicit Supervisor(const RunOptions& options)
      : options_(options),
        events_(options, output_),
        ranks_(static_cast<std::size_t>(options.ranks)),
        processes_([this](int rank, auto stream, const std::string& line) {
          output_.print(stream, cat("[", name(rank), "] ", line));
        }) {
    tools::adopt_orphans();
    if (!options.master_port) free_port_.emplace();
    port_ = free_port_ ? free_port_->number() : options.master_port.value_or(0);
    if (options.chaos) injector_.emplace(*options.chaos, options.warmup, options.duration);
  }

  int run() {
    events_.print(cat(
        "starting ", tools::count_of(ranks_.size(), "rank"), " of job ",
        detail::quoted(options_.job), " with MASTER_ADDR=", options_.master_addr, " MASTER_PORT=",
        port_, options_.chaos ? cat(", and faults from --seed ", options_.chaos->seed) : ""));
    for (int rank = 0; rank < options_.ranks && !stopping_; ++rank) {
      start(rank);
      check_signals();
    }
    if (injector_ && !stopping_ && options_.warmup > 0s) {
      events_.print(
          cat("the faults begin once the ranks have connected, or after ", options_.warmup));
    }
    if (injector_ && !stopping_) warn_of_faults_that_cannot_fit();
    while (!processes_.empty() || (!stopping_ && any_awaits_restart())) step();

    suspension_.reset();  // The wait for a reader must not hold up Ctrl-Z.
    const bool passed = events_.report();
    output_.finish();
    check_signals();
    if (interrupt_ != 0) throw tools::Interrupted(interrupt_);
    return status_ == 0 && (!passed || output_.has_failed()) ? EXIT_FAILURE : status_;
  }

 private:
  struct Rank {
    int starts = 0;
    int failures_in_a_row = 0;
    Clock::time_point started_at{};
    /// Set when this process kills the rank, or when the rank fails and will be restarted.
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

  void warn_of_faults_that_cannot_fit() const {
    if (!options_.chaos || !options_.duration) return;
    for (const FaultKind kind : options_.chaos->kinds) {
      const bool kill = kind == FaultKind::kill;
      if ((kill ? options_.chaos->down_for : options_.chaos->freeze_for) < *options_.duration)
        continue;
      events_.print(cat("no ", to_string(kind), " fits into --duration; shorten ",
                        kill ? "--down-for" : "--freeze-for"));
    }
  }

  void step() {
    const std::map<int, ExitStatus> ended = processes_.poll(tick, output_.is_backed_up());
    processes_.reap_orphans();
    check_signals();
    events_.read_events();
    for (const auto& [rank, status] : ended) handle_end(rank, status, to_string(status));
    events_.update_outcomes();

    const Clock::time_point now = Clock::now();
    if (stopping_) {
      if (now >= kill_at_)
        kill_all(
            cat("killing the ranks that did not stop within ", format_duration(options_.grace)));
      return;
    }
    for (int rank = 0; rank < options_.ranks && !stopping_; ++rank) undo_if_due(rank, now);
    const Duration elapsed = events_.elapsed();
    // The run goes on beyond --duration until the last fault has an outcome.
    if (options_.duration && elapsed >= *options_.duration && !events_.fault_is_open()) {
      stop(SIGTERM, "--duration has passed");
    } else if (injector_ && !stopping_) {
      const std::optional<tools::Fault> fault =
          injector_->take_due(elapsed, events_.all_connected(), !events_.fault_is_open());
      if (fault) inject(*fault);
    }
  }

  /// The ranks are in groups of their own, which Ctrl-Z does not reach.
  void suspend() {
    processes_.signal_all(SIGSTOP);
    Suspension::stop_until_continued();
    for (int rank = 0; rank < options_.ranks; ++rank) {
      tools::Child* process = processes_.find(rank);
      if (process != nullptr && (stopping_ || !state(rank).thaw_at)) process->signal(SIGCONT);
    }
  }

  void check_signals() {
    if (Suspension::is_requested()) suspend();
    while (const int signal = warnings_.take()) {
      events_.print(cat("passing signal ", signal, " on to the ranks"));
      processes_.pass_on_to_all(signal);
    }
    try {
      interrupts_.check();
    } catch (const tools::Interrupted& interrupted) {
      const int signal = interrupted.signal();
      if (interrupt_ == 0) {
        interrupt_ = signal;
        interrupted_at_ = Clock::now();
        stop(signal == SIGPIPE ? SIGTERM : signal,
             signal == SIGPIPE ? "the reader of the output has gone" : cat("got signal ", signal));
      } else if (signal != SIGPIPE && Clock::now() - interrupted_at_ > 100ms) {
        // Two signals within 100 ms count as one: `timeout` and other wrappers pass a signal on
        // twice.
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
    events_.prepare(rank, child.environment);
    one.restart_at.reset();
    one.started_at = Clock::now();
    try {
      tools::Child& process = processes_.add(rank, tools::Child(child));
      process.close_input();
      events_.started(rank, process.pid(), one.started_at);
      events_.print(
          cat(name(rank), one.starts++ == 0 ? " is" : " is restarted as", " pid ", process.pid()));
    } catch (const std::system_error& error) {
      handle_failed_start(rank, error);
    }
  }

  /// A first start that fails ends the run. A restart may fail for a moment, as while the program
  /// is replaced or memory is short, so it counts as a life that failed at once.
  void handle_failed_start(int rank, const std::system_error& error) {
    const ExitStatus status{.code =
                                error.code() == std::errc::no_such_file_or_directory ? 127 : 126};
    const std::string why = error.what() + hint_for(error.code(), options_.program.front());
    if (state(rank).starts == 0) {
      status_ = status.code;
      return stop(SIGTERM, why);
    }
    events_.print(why);
    events_.started(rank, /*pid=*/0, state(rank).started_at);
    handle_end(rank, status, "could not be restarted");
  }

  void undo_if_due(int rank, Clock::time_point now) {
    Rank& one = state(rank);
    tools::Child* process = processes_.find(rank);
    if (process == nullptr && one.restart_at && now >= *one.restart_at) start(rank);
    if (process != nullptr && one.thaw_at && now >= *one.thaw_at) {
      one.thaw_at.reset();
      events_.thawed(rank);
      process->signal(SIGCONT);
      events_.print(name(rank) + " is thawed");
    }
  }

  void inject(const tools::Fault& fault) {
    tools::Child* process = processes_.find(fault.rank);
    if (process == nullptr || process->wait_for(0s)) {
      return events_.print(
          cat("skipping a ", to_string(fault.kind), ": ", name(fault.rank), " is not running"));
    }
    events_.fault_injected(fault);
    process->signal(signal_of(fault.kind));
    Rank& one = state(fault.rank);
    (fault.kind == FaultKind::kill ? one.restart_at : one.thaw_at) =
        Clock::now() + (fault.restart_at - fault.inject_at);
  }

  void handle_end(int rank, ExitStatus status, const std::string& how) {
    Rank& one = state(rank);
    one.thaw_at.reset();
    if (status.wrapper_signal != 0 && !stopping_) {
      events_.print(cat("signal ", status.wrapper_signal, " ended the script in front of ",
                        name(rank), ", so any later commands did not run; give the script a trap"));
    }
    const bool expected = stopping_ || one.restart_at || status.success();
    if (!expected) {
      events_.failed(rank, status);
      handle_failure(rank, status, cat(name(rank), " ", how));
    } else if (!stopping_ && !one.restart_at) {
      events_.print(name(rank) + " has finished");
    } else if (stopping_ && crashed_while_stopping(status)) {
      events_.failed(rank, status);
      events_.print(cat(name(rank), " ", how, " while it was stopping"));
      if (status_ == 0) status_ = shell_status(status);
    }
    events_.ended(rank, status, one.restart_at.has_value());
  }

  /// A program that was told to stop may exit with any status, but these signals mean a crash.
  static bool crashed_while_stopping(ExitStatus status) {
    return status.signal == SIGSEGV || status.signal == SIGBUS || status.signal == SIGILL ||
           status.signal == SIGFPE;
  }

  void handle_failure(int rank, ExitStatus status, const std::string& what) {
    Rank& one = state(rank);
    if (Clock::now() - one.started_at >= steady_uptime) one.failures_in_a_row = 0;
    if (options_.restart && one.failures_in_a_row < options_.max_restarts) {
      const Duration backoff = backoff_after(one.failures_in_a_row++);
      one.restart_at = Clock::now() + backoff;
      return events_.print(cat(what, "; restarting it in ", format_duration(backoff)));
    }
    if (status_ == 0) status_ = shell_status(status);
    const std::string why =
        options_.restart
            ? cat(what, " after ",
                  tools::count_of(static_cast<std::uint64_t>(options_.max_restarts), "restart"),
                  " in a row")
            : what;
    if (options_.keep_going) return events_.print(why + "; the others go on");
    stop(SIGTERM,
         why + (options_.restart || processes_.empty() ? "" : " (see --restart and --keep-going)"));
  }

  void stop(int signal, const std::string& why) {
    events_.print(why + (processes_.empty() || stopping_ ? "" : "; stopping the ranks"));
    if (std::exchange(stopping_, true)) return;
    events_.close();
    kill_at_ = Clock::now() + options_.grace;
    processes_.ask_all_to_stop(signal);
    processes_.thaw_all();
  }

  void kill_all(const std::string& why) {
    kill_at_ = Clock::time_point::max();
    if (!processes_.empty()) events_.print(why);
    processes_.signal_all(SIGKILL);
  }

  const RunOptions& options_;
  tools::Interrupts interrupts_;
  tools::Warnings warnings_;
  std::optional<Suspension> suspension_{std::in_place};
  Output output_;
  EventCollector events_;
  std::optional<tools::Port> free_port_;
  int port_ = 0;
  std::optional<FaultInjector> injector_;
  std::vector<Rank> ranks_;
  tools::ProcessSet processes_;

  bool stopping_ = false;
  Clock::time_point kill_at_{};
  /// The first signal that came, and when.
  int interrupt_ = 0;
  Clock::time_point interrupted_at_{};
  /// The exit status of the first rank that failed and was not restarted.
  int status_ = 0;
};

}  // namespace

int run(const RunOptions& options) {
  require_free_port(options);
  return Supervisor(options).run();
}

}  // namespace manyworld::cli
