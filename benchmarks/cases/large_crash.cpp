// The `large_crash` case: how soon a peer with gigabytes resident is reported after its SIGKILL.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <csignal>
#include <fstream>
#include <iostream>
#include <manyworld/manyworld.hpp>
#include <stdexcept>

#include "case.hpp"
#include "process/child.hpp"
#include "two_ranks.hpp"

namespace manyworld::bench {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t resident_bytes = 4096 * mib;
constexpr double limit_ms = 20;
constexpr auto time_to_grow = 120s;

/// The timeout is so long that the loss cannot be the watchdog's report.
WorldOptions options_for(const Trial& trial, int rank, const std::string& address) {
  const Backend backend = trial.contender.route == "tcp" ? Backend::tcp : Backend::automatic;
  return {"large", rank, 2, address, backend, 2 * time_to_grow};
}

/// Joins, fills its memory, says so, and idles until it is killed.
void run_victim(const Trial& trial) {
  std::string line;
  std::getline(std::cin, line);
  WorldManager manager;
  const World world = manager.join(options_for(trial, 1, line));

  // Small pages are the hard case: they take the kernel far longer to free.
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
  if (mmap(nullptr, trial.bytes, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) {
    throw std::bad_alloc();
  }

  world.send({}, 0).wait().value();
  std::getline(std::cin, line);
}

std::size_t resident_bytes_of(int pid) {
  std::size_t mapped = 0;
  std::size_t resident = 0;
  std::ifstream("/proc/" + std::to_string(pid) + "/statm") >> mapped >> resident;
  return resident * static_cast<std::size_t>(getpagesize());
}

double time_to_report(const Trial& trial) {
  WorldManager manager({.log_level = LogLevel::error});
  const World world = manager.join(options_for(trial, 0, "127.0.0.1:0"));
  tools::Child victim({.argv = trial.argv});
  victim.write(world.address() + "\n");
  world.recv(1, {.timeout = time_to_grow}).wait().value();
  if (to_string(world.status().peers.at(0).link) != trial.contender.route ||
      resident_bytes_of(victim.pid()) < trial.bytes) {
    throw std::runtime_error("the victim is on another link, or its memory is not resident");
  }

  Work<Message> pending = world.recv(1, {.timeout = time_to_grow});
  if (pending.wait_for(10ms)) throw std::runtime_error("the victim was lost before the signal");
  const Clock::time_point killed = Clock::now();
  victim.signal(SIGKILL);
  const Error error = pending.wait().error();
  const std::chrono::duration<double, std::milli> taken = Clock::now() - killed;
  if (error.code != Errc::peer_lost) throw Exception(error);
  return taken.count();
}

}  // namespace

Case large_crash_case() {
  // A small machine gets a smaller victim, and no verdict.
  const auto installed = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * getpagesize());
  return {.name = "large_crash",
          .unit = "ms",
          .sizes = {std::min(resident_bytes, std::bit_floor(installed / 3))},
          .targets = {{.route = "shm", .bytes = resident_bytes, .limit = limit_ms},
                      {.route = "tcp", .bytes = resident_bytes, .limit = limit_ms}},
          .rounds = slow_rounds,
          .quick_rounds = 1,
          .applies_to = is_manyworld_link,
          .sample = time_to_report,
          .in_child = run_victim};
}

}  // namespace manyworld::bench
