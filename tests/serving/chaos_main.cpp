// Sends requests through a pipeline of processes that are killed, frozen or replaced meanwhile, and
// checks that each gets exactly one result, and the right one.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <iostream>
#include <mutex>
#include <random>
#include <thread>

#include "gpu/placement.hpp"
#include "manyworld/gpu.hpp"
#include "manyworld/serving.hpp"
#include "process/child.hpp"
#include "process/interrupts.hpp"

namespace mw = manyworld;
using namespace std::chrono_literals;

namespace {

using Clock = std::chrono::steady_clock;
using mw::tools::Child;

constexpr auto patience = 60s;
constexpr std::int64_t window = 48;

struct Options {
  std::int64_t requests = 100'000;
  int kills = 100;
  int freezes = 100;
  bool roll = false;
  int stages = 3;
  int replicas = 2;
  double timeout = 1;
  std::string backend = "auto";
  bool gpu = false;
  std::uint64_t seed = 1;
  /// For the replicas that it starts.
  std::string leader;
  int stage = 0;
};

void require(bool condition, const std::string& otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

mw::WorldOptions world_options(const Options& options, int process) {
  mw::WorldOptions world{.backend = mw::parse_backend(options.backend)};
  world.timeout = std::chrono::round<mw::Duration>(std::chrono::duration<double>(options.timeout));
  if (!options.gpu) return world;
  mw::tools::keep_nccl_on_loopback();
  world.device = mw::tools::gpu_of(process);
  mw::warm_up(*world.device).value();
  return world;
}

/// A stage that is skipped, repeated or out of turn gives another value.
std::uint64_t step(std::uint64_t value, int stage) {
  return value * (2 * static_cast<std::uint64_t>(stage) + 3) + 1;
}

/// One in sixteen is too large to travel with its header, so faults also hit transfers.
std::int64_t length_of(std::int64_t request) {
  return request % 16 == 0 ? 12'000 : 1 + request % 50;
}

std::uint64_t input_at(std::int64_t request, std::size_t index) {
  return (static_cast<std::uint64_t>(request) << 20U) + index;
}

/// Prints how often its handler ran.
int serve(const Options& options) {
  const mw::tools::Interrupts interrupts;
  const mw::WorldOptions world = world_options(options, 1 + options.stage);
  const mw::Device device = world.device.value_or(mw::Device{});
  mw::Replica replica({.address = options.leader,
                       .stage = options.stage,
                       .world = world,
                       .manager = {.log_level = mw::LogLevel::off}});
  std::int64_t runs = 0;
  const mw::Handler handler = [&](mw::Message message) {
    ++runs;
    require(message.tensors.at(0).device() == device, "the input is on another device");
    const mw::Tensor values = message.tensors[0].to({});
    for (std::uint64_t& value : values.values<std::uint64_t>()) value = step(value, options.stage);
    message.tensors[0] = values.to(device);
    return message;
  };
  while (replica.run_for(handler, 5ms).value()) {
    try {
      interrupts.check();
    } catch (const mw::tools::Interrupted&) {
      replica.drain();
    }
  }
  std::cout << runs << std::endl;
  return 0;
}

class Run {
 public:
  Run(const Options& options, std::vector<std::string> argv)
      : options_(options),
        argv_(std::move(argv)),
        world_(world_options(options, 0)),
        results_(static_cast<std::size_t>(options.requests)),
        pool_({.address = "127.0.0.1:0",
               .stages = options.stages,
               .world = world_,
               .manager = {.log_level = mw::LogLevel::off}}) {}

  void go() {
    for (int i = 0; i < options_.stages * options_.replicas; ++i) fleet_.push_back(start(i));
    for (const Child& child : fleet_) await_membership(child, true);
    const Clock::time_point start = Clock::now();
    options_.roll ? roll() : strike();
    submit_up_to(options_.requests);
    await([&] { return ended_ >= options_.requests; }, "some requests never ended");
    const std::chrono::duration<double> took = Clock::now() - start;
    if (options_.roll) {
      for (Child& child : fleet_) child.signal(SIGTERM);
      for (Child& child : fleet_) await_drain(child);
    }
    const mw::PoolStatus status = pool_.status();
    pool_.close().value();

    const std::lock_guard lock(mutex_);
    const auto once = std::ranges::count(results_, 1);
    std::cout << options_.requests << " requests through " << options_.stages << " stages in "
              << took.count() << " s: " << once << " had exactly one result, " << wrong_
              << " failed or were wrong\n"
              << status.replicas_lost << " replicas lost, " << status.retries << " retries\n";
    require(once == options_.requests && wrong_ == 0, "not every request had its one right result");
    if (options_.roll) {
      std::cout << fleet_.size() << " replicas replaced, " << runs_ << " handler runs\n";
      require(runs_ == options_.requests * options_.stages, "a handler ran twice");
    } else {
      std::cout << options_.kills << " kills, " << options_.freezes << " freezes\n";
      require(status.retries != 0, "no fault hit a request");
    }
  }

 private:
  Child start(int place) {
    std::vector<std::string> argv = argv_;
    argv.insert(argv.end(), {"--leader", pool_.address(), "--stage",
                             std::to_string(place / options_.replicas)});
    return Child({.argv = std::move(argv)});
  }

  template <class F>
  void await(const F& condition, const std::string& otherwise) {
    const Clock::time_point deadline = Clock::now() + patience;
    std::unique_lock lock(mutex_);
    while (!condition()) {
      require(Clock::now() < deadline, otherwise);
      progress_.wait_for(lock, 1ms);
    }
  }

  bool is_member(const Child& child) const {
    return std::ranges::count(pool_.status().replicas, child.pid(), &mw::ReplicaStatus::pid) != 0;
  }

  void await_membership(const Child& child, bool member) {
    await([&] { return is_member(child) == member; },
          member ? "a replica did not join" : "a loss went unseen");
  }

  void submit_up_to(std::int64_t count) {
    for (; submitted_ < count; ++submitted_) {
      await([&] { return submitted_ - ended_ < window; }, "the pipeline has stalled");
      const mw::Tensor input = mw::Tensor::empty({length_of(submitted_)}, mw::uint64);
      const auto values = input.values<std::uint64_t>();
      for (std::size_t i = 0; i < values.size(); ++i) values[i] = input_at(submitted_, i);
      pool_
          .submit({.tensors = {input.to(world_.device.value_or(mw::Device{}))},
                   .tag = static_cast<mw::Tag>(submitted_),
                   .metadata = std::to_string(submitted_)})
          .on_done([this, number = submitted_](const auto& result) { record(number, result); });
    }
  }

  bool is_right(std::int64_t number, const mw::Message& result) const {
    if (result.tag != static_cast<mw::Tag>(number) || result.metadata != std::to_string(number) ||
        result.tensors.size() != 1 || result.tensors[0].numel() != length_of(number) ||
        result.tensors[0].device() != world_.device.value_or(mw::Device{})) {
      return false;
    }
    const mw::Tensor output = result.tensors[0].to({});
    std::size_t index = 0;
    return std::ranges::all_of(output.values<std::uint64_t>(), [&](std::uint64_t value) {
      std::uint64_t expected = input_at(number, index++);
      for (int stage = 0; stage < options_.stages; ++stage) expected = step(expected, stage);
      return value == expected;
    });
  }

  void record(std::int64_t number, const mw::Result<mw::Message>& result) {
    const bool right = result && is_right(number, *result);
    const std::lock_guard lock(mutex_);
    if (!right && ++wrong_ <= 10) {
      std::cerr << "request " << number << ": " << (result ? "wrong" : result.error().message())
                << '\n';
    }
    ++results_[static_cast<std::size_t>(number)];
    ++ended_;
    progress_.notify_one();
  }

  /// The faults are spread over the requests, and each strikes a pipeline that is full.
  void strike() {
    std::mt19937_64 random(options_.seed);
    const int faults = options_.kills + options_.freezes;
    int freezes_left = options_.freezes;
    const std::int64_t share = options_.requests / (faults + 1);
    for (int fault = 1; fault <= faults; ++fault) {
      const auto place = static_cast<int>(random() % fleet_.size());
      Child& victim = fleet_[static_cast<std::size_t>(place)];
      await_membership(victim, true);
      submit_up_to(share * fault);
      const bool freeze = static_cast<int>(random() % (faults - fault + 1)) < freezes_left;
      freezes_left -= freeze ? 1 : 0;
      victim.signal(freeze ? SIGSTOP : SIGKILL);
      submit_up_to(share * fault + std::min(window, share) / 2);
      await_membership(victim, false);
      // One that wakes still has requests that others have answered since.
      if (freeze && random() % 2 == 0) {
        victim.signal(SIGCONT);
      } else {
        victim = start(place);
      }
    }
  }

  void roll() {
    const auto places = static_cast<int>(fleet_.size());
    const std::int64_t share = options_.requests / (places + 1);
    for (int place = 0; place < places; ++place) {
      Child old = std::exchange(fleet_[static_cast<std::size_t>(place)], start(place));
      await_membership(fleet_[static_cast<std::size_t>(place)], true);
      submit_up_to(share * place + share / 2);
      old.signal(SIGTERM);
      submit_up_to(share * (place + 1));
      await_drain(old);
    }
  }

  /// It has had its SIGTERM. A second could reach it while it exits, and kill it.
  void await_drain(Child& child) {
    const auto status = child.wait_for(patience);
    require(status && status->success(), "a replica did not drain");
    runs_ += std::stoll(child.read_line(patience).value());
  }

  const Options options_;
  const std::vector<std::string> argv_;
  const mw::WorldOptions world_;
  std::int64_t submitted_ = 0;
  std::int64_t runs_ = 0;
  std::mutex mutex_;
  std::condition_variable progress_;
  std::vector<int> results_;
  std::int64_t ended_ = 0;
  std::int64_t wrong_ = 0;
  mw::Pool pool_;
  std::vector<Child> fleet_;
};

}  // namespace

int main(int argc, char** argv) {
  Options options;
  CLI::App app("Checks every result of a pipeline whose replicas are killed, frozen or replaced.");
  app.option_defaults()->always_capture_default();
  app.add_option("--requests", options.requests)->check(CLI::Range(100, 100'000'000));
  app.add_option("--kills", options.kills)->check(CLI::Range(0, 1'000'000));
  app.add_option("--freezes", options.freezes)->check(CLI::Range(0, 1'000'000));
  app.add_flag("--roll", options.roll, "In place of faults, replace each replica by draining it");
  app.add_option("--stages", options.stages)->check(CLI::Range(1, 64));
  app.add_option("--replicas", options.replicas, "Of each stage")->check(CLI::Range(1, 64));
  app.add_option("--timeout", options.timeout, "The watchdog's, in seconds");
  app.add_option("--backend", options.backend);
  app.add_flag("--gpu", options.gpu, "Use CUDA tensors; exits with 77 if there is no GPU");
  app.add_option("--seed", options.seed);
  app.add_option("--leader", options.leader)->group("");
  app.add_option("--stage", options.stage)->group("");
  CLI11_PARSE(app, argc, argv);
  // A false alarm would run requests twice, and a rolling replacement has no freeze to notice.
  if (options.roll) options.timeout = 60;

  try {
    if (!options.leader.empty()) return serve(options);
    if (options.gpu && !mw::gpu_count()) {
      std::cout << "Skipped: " << mw::gpu_count().error().cause << '\n';
      return 77;
    }
    std::vector<std::string> arguments(argv, argv + argc);
    arguments[0] = mw::tools::own_executable();
    Run(options, std::move(arguments)).go();
  } catch (const std::exception& error) {
    std::cerr << "manyworld_serving_chaos: " << error.what() << '\n';
    return 1;
  }
}
