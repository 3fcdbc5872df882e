// The `churn` case: a healthy world's throughput while another is killed and rejoined.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <functional>
#include <iostream>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>

#include "case.hpp"
#include "helper_process.hpp"
#include "process/descriptor.hpp"
#include "steady_traffic.hpp"
#include "two_ranks.hpp"

namespace manyworld::bench {
namespace {

constexpr std::chrono::milliseconds kill_period(100);

/// Joins, swaps messages without tensors with the leader, and idles until it is killed.
void run_churn_victim(const Trial& trial, const std::string& address,
                      const std::function<void()>& on_joined) {
  WorldManager manager;
  const World world = join_as(1, manager, trial, "victim", address);
  world.send({}, 0).wait().value();
  world.recv(0).wait().value();
  on_joined();
  static_cast<void>(world.recv(0).wait());
}

/// A victim that is forked, as by a fork server, and so loads no program. The destructor kills it.
class ForkedVictim {
 public:
  /// Returns once it has joined. This process must have no other thread.
  ForkedVictim(const Trial& trial, const std::string& address) {
    tools::Pipe joined = tools::make_pipe();
    pid_ = ::fork();
    if (pid_ < 0) tools::fail(errno, "cannot fork a victim");
    if (pid_ == 0) {
      try {
        run_churn_victim(trial, address, [&] { joined.writer.close(); });
      } catch (const std::exception& error) {
        std::cerr << "a victim failed: " << error.what() << std::endl;
      }
      ::_exit(1);
    }
    joined.writer.close();
    tools::LineReader{std::move(joined.reader), {}}.fill(Clock::now() + *setup_limit.timeout);
  }
  ForkedVictim(const ForkedVictim&) = delete;
  ForkedVictim& operator=(const ForkedVictim&) = delete;
  ~ForkedVictim() {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }

 private:
  pid_t pid_ = -1;
};

/// Starts a victim, and for each "fork N" or "exec N" that it reads, replaces it N times.
/// It is a process of its own because a fork would stall the leader, and make its pages fault
/// afterwards.
void run_killer(const Trial& trial) {
  const std::string address = read_word();
  auto forked = std::make_unique<ForkedVictim>(trial, address);
  std::optional<HelperProcess> executed;
  for (std::string way = read_word(); !way.empty(); way = read_word()) {
    const int kills = std::stoi(read_word());
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < kills; ++i) {
      std::this_thread::sleep_until(start + i * kill_period);
      forked.reset();
      executed.reset();
      if (way == "fork") {
        forked = std::make_unique<ForkedVictim>(trial, address);
      } else {
        executed.emplace(trial, "victim").send_words(address);
        executed->await_answer();
      }
    }
  }
}

void run_churn_role(const Trial& trial) {
  const std::string role = read_word();
  if (role == SteadyTraffic::role) SteadyTraffic::run_sender(trial);
  if (role == "killer") run_killer(trial);
  if (role == "victim") run_churn_victim(trial, read_word(), [] { answer(); });
}

/// Serves both worlds from one `recv_any` loop.
class ChurnLeader {
 public:
  explicit ChurnLeader(const Trial& trial) : trial_(trial) {
    killer_.send_words(victims_.address());
    await_on_route(victims_, trial);
  }

  /// Has the victim replaced `kills` times, by "fork" or by "exec", and serves until all have
  /// joined and `length` is over. Returns the healthy world's messages per second.
  double serve(Seconds length, int kills = 0, const std::string& way = {}) {
    if (kills > 0) killer_.send_words(way + " " + std::to_string(kills));
    kills_ += kills;
    traffic_.restart_count();
    // Reading the clock would show in the rate of small messages.
    const int batch = trial_.bytes < mib ? 64 : 1;
    do {
      for (int i = 0; i < batch; ++i) serve_one();
      if (traffic_.counted_for() > length + *setup_limit.timeout) {
        throw std::runtime_error("a victim did not rejoin");
      }
    } while (traffic_.counted_for() < length || joins_ <= kills_ || traffic_.counted() == 0);
    if (losses_ != kills_) throw std::runtime_error("the losses do not match the kills");
    return static_cast<double>(traffic_.counted()) / traffic_.counted_for().count();
  }

  void finish() { killer_.finish(); }

 private:
  void serve_one() {
    const Result<Message> message = manager_.recv_any().wait();
    if (!message) {
      const Error& error = message.error();
      if (error.code != Errc::peer_lost || error.world != victims_.name()) throw Exception(error);
      ++losses_;
    } else if (message->tensors.empty()) {
      ++joins_;
      message->from.send({}).detach();
    } else {
      traffic_.take(*message);
    }
  }

  const Trial& trial_;
  WorldManager manager_{ManagerOptions{.log_level = LogLevel::error}};
  SteadyTraffic traffic_{manager_, manager_.inbox(), trial_};
  World victims_ = join_as(0, manager_, trial_, "victim");
  HelperProcess killer_{trial_, "killer"};
  int kills_ = 0;
  int losses_ = 0;
  int joins_ = 0;
};

/// The rate without kills is timed before and after them, between the same two processes.
std::vector<double> sample_churn(const Trial& trial) {
  const int kills = std::max(1, static_cast<int>(std::lround(trial.duration * 4 / kill_period)));
  ChurnLeader leader(trial);
  leader.serve(trial.duration);
  const double before = leader.serve(trial.duration * 2);
  Seconds churned{};
  const auto churn = [&](const std::string& way) {
    const Clock::time_point start = Clock::now();
    const double rate = leader.serve(kills * kill_period, kills, way);
    churned += Clock::now() - start;
    return rate;
  };
  const double forking = churn("fork");
  const double between = leader.serve(trial.duration * 2);
  const double executing = churn("exec");
  const double after = leader.serve(trial.duration * 2);
  leader.finish();
  return {between, 2 * forking / (before + between), 2 * executing / (between + after),
          2 * kills / churned.count()};
}

}  // namespace

Case churn_case() {
  return {.name = "churn",
          .sizes = {64, 4 * mib},
          .rounds = slow_rounds,
          .quick_rounds = 1,
          .applies_to = is_manyworld_link,
          .in_child = run_churn_role,
          .figures = {{.name = "calm", .unit = "messages/s", .higher_is_better = true},
                      {.name = "fork_ratio", .unit = "x", .higher_is_better = true, .limit = 0.9},
                      {.name = "exec_ratio", .unit = "x", .higher_is_better = true, .limit = 0.9},
                      {.name = "rejoins", .unit = "1/s"}},
          .sample_figures = sample_churn,
          .duration = Seconds(0.125)};
}

}  // namespace manyworld::bench
