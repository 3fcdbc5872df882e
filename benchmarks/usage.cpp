// What this process uses of the machine.
#include "usage.hpp"

#include <sys/resource.h>

#include <cerrno>
#include <ctime>
#include <fstream>
#include <stdexcept>
#include <string>
#include <system_error>

#include "case.hpp"

namespace manyworld::bench {
namespace {

std::size_t number_after(const std::string& key, const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::system_error(errno, std::generic_category(), "cannot open " + path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return std::stoull(line.substr(key.size()));
  }
  throw std::runtime_error(path + " has no " + key);
}

}  // namespace

std::size_t own_threads() { return number_after("Threads:", "/proc/self/status"); }

// The figure in `status` comes from counters that lag.
std::size_t own_resident_bytes() { return number_after("Rss:", "/proc/self/smaps_rollup") * kib; }

double percent_of_core(const std::function<void()>& activity) {
  const Clock::time_point start = Clock::now();
  const std::clock_t before = std::clock();
  activity();
  const Seconds used(static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC);
  return 100 * used / (Clock::now() - start);
}

void allow_all_descriptors() {
  rlimit limits{};
  getrlimit(RLIMIT_NOFILE, &limits);
  limits.rlim_cur = limits.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limits);
}

}  // namespace manyworld::bench
