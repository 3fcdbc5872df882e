// Reads the process's usage from /proc.
#include "support/usage.hpp"

#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <thread>
#include <utility>

namespace manyworld::test {
namespace {

/// The number after `key` in a file of `key number` lines.
std::size_t field(const std::string& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return std::stoull(line.substr(key.size()));
  }
  throw std::runtime_error(path + " has no " + key);
}

rlimit descriptor_limits() {
  rlimit limits{};
  ::getrlimit(RLIMIT_NOFILE, &limits);
  return limits;
}

void set_descriptor_limit(std::size_t limit) {
  rlimit limits = descriptor_limits();
  limits.rlim_cur = limit;
  ::setrlimit(RLIMIT_NOFILE, &limits);
}

/// Returns the old value.
std::optional<std::string> set_variable(const std::string& name,
                                        const std::optional<std::string>& value) {
  std::optional<std::string> before;
  if (const char* text = std::getenv(name.c_str())) before = text;
  if (value) {
    ::setenv(name.c_str(), value->c_str(), 1);
  } else {
    ::unsetenv(name.c_str());
  }
  return before;
}

}  // namespace

std::vector<int> open_descriptors() {
  std::vector<int> descriptors;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    descriptors.push_back(std::stoi(entry.path().filename()));
  }
  // The listing had a descriptor of its own.
  std::erase_if(descriptors, [](int descriptor) { return ::fcntl(descriptor, F_GETFD) < 0; });
  return descriptors;
}

std::size_t thread_count() { return field("/proc/self/status", "Threads:"); }

std::size_t mapping_count(std::string_view text, std::optional<int> pid) {
  std::ifstream maps("/proc/" + (pid ? std::to_string(*pid) : "self") + "/maps");
  std::size_t count = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find(text) != std::string::npos) ++count;
  }
  return count;
}

std::size_t resident_bytes() { return field("/proc/self/status", "VmRSS:") * 1024; }

std::size_t heap_bytes() {
  const auto info = ::mallinfo2();
  return info.uordblks + info.hblkhd;
}

std::size_t available_bytes() {
  const std::size_t machine = field("/proc/meminfo", "MemAvailable:") * 1024;
  std::ifstream limit_file("/sys/fs/cgroup/memory.max");
  std::size_t limit = 0;
  return limit_file >> limit ? std::min(machine, limit) : machine;
}

double cpu_share_over(Duration period) {
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(period);
  const double spent = static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC;
  return spent / std::chrono::duration<double>(period).count();
}

DescriptorLimit::DescriptorLimit(std::size_t limit)
    : value_(std::min<std::size_t>(limit, descriptor_limits().rlim_max)),
      before_(descriptor_limits().rlim_cur) {
  set_descriptor_limit(value_);
}

DescriptorLimit::~DescriptorLimit() { set_descriptor_limit(before_); }

Variable::Variable(std::string name, const std::optional<std::string>& value)
    : name_(std::move(name)), before_(set_variable(name_, value)) {}

Variable::~Variable() { set_variable(name_, before_); }

}  // namespace manyworld::test
