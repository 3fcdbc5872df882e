// Sets up a demo's process, and starts and outlives its ranks.
#include "common/launcher.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <map>
#include <new>

#include "common/device.hpp"
#include "common/output.hpp"
#include "process/interrupts.hpp"

namespace demo {
namespace {

using namespace std::chrono_literals;
using mw::tools::Child;
using mw::tools::ExitStatus;
using Clock = std::chrono::steady_clock;

/// How long after `--duration` a rank may take to leave before it is killed.
constexpr auto grace = mw::default_leave_timeout + 5s;

void prepare_process() {
  // A closed standard stream's number would go to one of the library's sockets.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) < 0) ::open("/dev/null", O_RDWR | O_CLOEXEC);
  }
  // A script's background job inherits SIGINT as ignored, and the first process of a container
  // gets only the signals that it handles.
  for (const int signal : {SIGINT, SIGTERM, SIGPIPE}) {
    std::signal(signal, ::getpid() == 1 ? mw::tools::die_of : SIG_DFL);
  }
  std::signal(SIGCHLD, SIG_DFL);
}

std::vector<std::string> flags_for(int rank) {
  return {"--multihost", "--rank", std::to_string(rank)};
}

std::string restart_command(const Options& options, int rank) {
  std::string command;
  for (const std::string& word : options.command) {
    const bool needs_quotes = word.find_first_of(" []*?") != std::string::npos;
    command += needs_quotes ? "'" + word + "' " : word + " ";
  }
  return command + "--multihost --rank " + std::to_string(rank);
}

/// Killing ranks is what the demos are for, but a crash of their own is a failure.
bool is_failure(ExitStatus status) {
  for (const int signal : {SIGKILL, SIGTERM, SIGINT, SIGHUP}) {
    if (status.signal == signal) return false;
  }
  return !status.success();
}

class Ranks {
 public:
  Ranks() = default;
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  /// All are stopped before any is killed, so that none reports the others' deaths.
  ~Ranks() {
    for (auto& [rank, child] : running_) child.signal(SIGSTOP);
  }

  void add(int rank, Child child) { running_.emplace(rank, std::move(child)); }
  [[nodiscard]] bool empty() const { return running_.empty(); }

  void thaw() {
    for (auto& [rank, child] : running_) child.thaw();
  }

  std::map<int, ExitStatus> take_ended() {
    std::map<int, ExitStatus> ended;
    for (auto& [rank, child] : running_) {
      if (const std::optional<ExitStatus> status = child.wait_for(0s)) ended.emplace(rank, *status);
    }
    for (const auto& [rank, status] : ended) running_.erase(rank);
    return ended;
  }

 private:
  std::map<int, Child> running_;
};

}  // namespace

int run_main(Program program, int argc, char** argv, int (*run)(const Options&)) {
  try {
    prepare_process();
    std::variant<Options, int> parsed = parse_options(program, argc, argv);
    if (const int* status = std::get_if<int>(&parsed)) return *status;
    auto& options = std::get<Options>(parsed);
    options.device = prepare_device(options);
    return run(options);
  } catch (const mw::tools::Interrupted& interrupted) {
    mw::tools::die_of(interrupted.signal());
  } catch (const mw::Exception& exception) {
    const bool busy = exception.code() == mw::Errc::address_in_use;
    remark(std::string("error: ") + exception.what() + (busy ? " (try another --port)" : ""));
  } catch (const std::bad_alloc&) {
    remark("error: out of memory (try fewer --bytes)");
  } catch (const std::exception& exception) {
    remark(std::string("error: ") + exception.what());
  }
  return EXIT_FAILURE;
}

Child start_rank(const Options& options, int rank, const std::vector<std::string>& extra_flags) {
  std::vector<std::string> argv = options.command;
  argv.front() = mw::tools::own_executable();
  argv.insert(argv.end(), extra_flags.begin(), extra_flags.end());
  Child child({.argv = argv, .capture = mw::tools::Capture::nothing});
  say("PID for rank " + std::to_string(rank) + " is " + std::to_string(child.pid()));
  return child;
}

int launch_ranks(const Options& options) {
  const mw::tools::Interrupts interrupts;
  Ranks ranks;
  for (int rank = 0; rank < options.size; ++rank) {
    interrupts.check();
    ranks.add(rank, start_rank(options, rank, flags_for(rank)));
  }

  const Clock::time_point start = Clock::now();
  const auto overdue = [&](mw::Duration by) {
    return options.duration && Clock::now() - start > *options.duration + by;
  };
  bool failed = false;
  while (!ranks.empty()) {
    interrupts.check(50ms);
    const std::map<int, ExitStatus> ended = ranks.take_ended();
    interrupts.check();  // Ctrl-C reaches the ranks too, and those deaths are no news.
    for (const auto& [rank, status] : ended) {
      if (status.signal == SIGPIPE) throw mw::tools::Interrupted(SIGPIPE);
      // A leader that refuses to run has said why, and its senders would wait for ever.
      if (rank == 0 && status.code > 0) return status.code;
      failed = failed || is_failure(status);
      if (status.signal != 0) {
        remark("Rank " + std::to_string(rank) + " " + to_string(status) +
               ". To restart it: " + restart_command(options, rank));
      }
    }
    if (overdue(0s)) ranks.thaw();  // A frozen rank must wake to leave.
    if (overdue(grace) && !ranks.empty()) {
      throw std::runtime_error("some ranks did not leave after --duration, and were killed");
    }
  }
  return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

}  // namespace demo
