// Sets up a demo's process, and starts and waits for its ranks.
#include "common/launcher.hpp"

#include <csignal>
#include <cstdlib>
#include <map>
#include <new>
#include <stdexcept>

#include "common/device.hpp"
#include "common/output.hpp"
#include "manyworld/startup.hpp"
#include "process/interrupts.hpp"
#include "process/process_set.hpp"
#include "text/format.hpp"
#include "text/token_check.hpp"

namespace demo {
namespace {

using namespace std::chrono_literals;
using mw::tools::Child;
using mw::tools::ExitStatus;
using Clock = std::chrono::steady_clock;

/// How long after `--duration` a rank may take to leave before it is killed.
constexpr auto grace = 15s;

std::vector<std::string> flags_for(int rank) {
  return {"--multihost", "--rank", std::to_string(rank)};
}

std::string restart_command(const Options& options, int rank) {
  return mw::tools::format_command(options.command) + " --multihost --rank " + std::to_string(rank);
}

/// Users are meant to kill ranks, so that is no failure. A crash or an error status is.
bool is_failure(ExitStatus status) {
  for (const int signal : {SIGKILL, SIGTERM, SIGINT, SIGHUP}) {
    if (status.signal == signal) return false;
  }
  return !status.success();
}

void require_token(const std::string& address) {
  const std::optional<std::string> missing = mw::tools::missing_token();
  if (!missing) return;
  // This throws if the address is malformed, which says nothing about where the ranks are.
  mw::options_from_env({.rank = 0, .size = 1, .address = address});
  throw std::runtime_error(*missing + " (if all ranks are on this machine, give --one-machine)");
}

}  // namespace

int run_main(Program program, int argc, char** argv, int (*run)(const Options&)) {
  try {
    mw::tools::prepare_process();
    std::variant<Options, int> parsed = parse_options(program, argc, argv);
    if (const int* status = std::get_if<int>(&parsed)) return *status;
    auto& options = std::get<Options>(parsed);
    if (!options.one_machine) require_token(options.address);
    options.device = prepare_device(options);
    return run(options);
  } catch (const mw::tools::Interrupted& interrupted) {
    mw::tools::die_of(interrupted.signal());
  } catch (const mw::Exception& exception) {
    const bool busy = exception.code() == mw::Errc::address_in_use;
    print_stderr_line(std::string("error: ") + exception.what() +
                      (busy ? " (try another --port)" : ""));
  } catch (const std::bad_alloc&) {
    print_stderr_line("error: out of memory (try fewer --bytes)");
  } catch (const std::exception& exception) {
    print_stderr_line(std::string("error: ") + exception.what());
  }
  return EXIT_FAILURE;
}

Child start_rank(const Options& options, int rank, const std::vector<std::string>& extra_flags) {
  std::vector<std::string> argv = options.command;
  argv.front() = mw::tools::own_executable();
  argv.insert(argv.end(), extra_flags.begin(), extra_flags.end());
  Child child({.argv = argv, .capture = mw::tools::Capture::nothing});
  print_line("PID for rank " + std::to_string(rank) + " is " + std::to_string(child.pid()));
  return child;
}

int launch_ranks(const Options& options) {
  const mw::tools::Interrupts interrupts;
  mw::tools::ProcessSet ranks;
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
    const std::map<int, ExitStatus> ended = ranks.poll(0s);
    interrupts.check();  // Ctrl-C reaches the ranks too, so do not report those deaths.
    for (const auto& [rank, status] : ended) {
      if (status.signal == SIGPIPE) throw mw::tools::Interrupted(SIGPIPE);
      // A leader that refuses to run has said why, and its senders would wait for ever.
      if (rank == 0 && status.code > 0) return status.code;
      failed = failed || is_failure(status);
      if (status.signal != 0) {
        print_stderr_line("Rank " + std::to_string(rank) + " " + to_string(status) +
                          ". To restart it: " + restart_command(options, rank));
      }
    }
    if (overdue(0s)) ranks.thaw_all();  // A frozen rank must wake to leave.
    if (overdue(grace) && !ranks.empty()) {
      throw std::runtime_error("some ranks did not leave after --duration, and were killed");
    }
  }
  return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

}  // namespace demo
