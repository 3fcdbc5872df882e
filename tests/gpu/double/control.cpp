// Implements the settings and gauges, and exports the two functions by which tests reach them.
#include "control.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>

namespace gpu_double {
namespace {

struct Default {
  std::string_view name;
  std::int64_t value;
};

#define GPU_DOUBLE_DEFAULT(name, value) Default{#name, value},
constexpr std::array defaults{GPU_DOUBLE_SETTINGS(GPU_DOUBLE_DEFAULT)};
#define GPU_DOUBLE_NAME(name) std::string_view(#name),
constexpr std::array gauge_names{GPU_DOUBLE_GAUGES(GPU_DOUBLE_NAME)};

struct Control {
  Control() {
    for (std::size_t i = 0; i < defaults.size(); ++i) {
      std::string variable = "GPU_DOUBLE_";
      for (const char letter : defaults[i].name) {
        variable += static_cast<char>(std::toupper(letter));
      }
      const char* text = std::getenv(variable.c_str());
      settings[i] = text != nullptr ? std::atoll(text) : defaults[i].value;
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::array<std::atomic<std::int64_t>, defaults.size()> settings{};
  std::array<std::atomic<std::int64_t>, gauge_names.size()> gauges{};
};

Control& control() { return immortal<Control>(); }

}  // namespace

Lock lock_driver() { return Lock(control().mutex); }

void wait(Lock& lock, const std::function<bool()>& condition) {
  control().changed.wait(lock, condition);
}

void notify() { control().changed.notify_all(); }

std::int64_t setting(Setting which) { return control().settings[static_cast<std::size_t>(which)]; }

void count(Gauge which, std::int64_t change) {
  control().gauges[static_cast<std::size_t>(which)] += change;
}

void spend(Setting budget, std::int64_t amount, const std::atomic<bool>* aborted) {
  std::atomic<std::int64_t>& left = control().settings[static_cast<std::size_t>(budget)];
  if (left < 0) return;
  Lock lock = lock_driver();
  const auto may_go = [&] { return left < 0 || left >= amount || (aborted && *aborted); };
  if (!may_go()) {
    count(Gauge::held, 1);
    wait(lock, may_go);
    count(Gauge::held, -1);
  }
  if (left >= amount) left -= amount;
}

CUresult injected_failure(Setting failing_calls) {
  std::atomic<std::int64_t>& left = control().settings[static_cast<std::size_t>(failing_calls)];
  for (std::int64_t now = left; now > 0;) {
    if (left.compare_exchange_weak(now, now - 1)) {
      return static_cast<CUresult>(setting(Setting::injected_error));
    }
  }
  return CUDA_SUCCESS;
}

void delay(Setting microseconds) {
  std::this_thread::sleep_for(std::chrono::microseconds(setting(microseconds)));
}

void violation(const std::string& what) {
  std::fprintf(stderr, "GPU double, pid %d: %s\n", ::getpid(), what.c_str());
  std::abort();
}

extern "C" void gpu_double_set(const char* name, std::int64_t value) {
  const auto* found = std::ranges::find(defaults, name, &Default::name);
  if (found == defaults.end()) violation(std::string("there is no setting ") + name);
  const Lock lock = lock_driver();
  control().settings[static_cast<std::size_t>(found - defaults.begin())] = value;
  notify();
}

extern "C" std::int64_t gpu_double_get(const char* name) {
  const auto* found = std::ranges::find(gauge_names, name);
  if (found == gauge_names.end()) violation(std::string("there is no gauge ") + name);
  return control().gauges[static_cast<std::size_t>(found - gauge_names.begin())];
}

}  // namespace gpu_double
