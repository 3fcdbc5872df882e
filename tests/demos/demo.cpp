// Starts the demos, collects their lines, and spells out the lines that they promise.
#include "demo.hpp"

#include <algorithm>
#include <csignal>
#include <ctime>
#include <fstream>
#include <iostream>

#include "support/routes.hpp"

#include "support/built_file.hpp"

namespace manyworld::test {
namespace {

std::string rank_name(int rank) { return "Rank " + std::to_string(rank); }

std::string suffix(const Program& program, int sender) {
  return program.names_worlds ? " in world" + std::to_string(sender) : "";
}

}  // namespace

Words operator+(Words left, const Words& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

std::string seconds(Duration duration) {
  return std::to_string(std::chrono::duration<double>(duration).count());
}

Words Program::on(const Port& port) const {
  return {path, "--port", std::to_string(port.number())};
}

std::string Program::sending(int sender) const {
  return rank_name(sender) + " is sending tensor to rank 0" + suffix(*this, sender);
}

std::string Program::sent(int sender) const {
  return rank_name(sender) + " sent tensor to rank 0" + suffix(*this, sender);
}

std::string Program::received(int sender) const {
  const std::string number = std::to_string(sender);
  return "Rank 0 received tensor tensor([" + number + ".]) from " + number + suffix(*this, sender);
}

std::string Program::aborted(int rank, int sender) const {
  return rank_name(rank) + "'s connection is aborted" + suffix(*this, sender);
}

std::string Program::reconnected(int rank, int sender) const {
  return rank_name(rank) + " is reconnected" + suffix(*this, sender);
}

std::string Program::left(int rank, int sender) const {
  return rank_name(rank) + " has left" + suffix(*this, sender);
}

const Program& single_world() {
  static const Program program{"single_world", built_file(MANYWORLD_SINGLE_WORLD), false};
  return program;
}

const Program& multi_world() {
  static const Program program{"multi_world", built_file(MANYWORLD_MULTI_WORLD), true};
  return program;
}

Words backends() {
  Words names;
  for (const RouteCase& route : every_route()) {
    const std::string name(to_string(route.backend));
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  }
  return names;
}

Words as_rank(int rank) { return {"--multihost", "--rank", std::to_string(rank)}; }

Demo::Demo(const Words& command, tools::Capture capture)
    : command_(command),
      process_({.argv = command, .capture = capture, .own_process_group = true}),
      reader_([this](const std::stop_token& stop) { read_output(stop); }) {}

Demo::~Demo() {
  process_.kill();
  reader_ = {};
  // Most ranks are killed, so their exit status cannot carry a sanitizer's verdict.
  EXPECT_EQ(count_text("Sanitizer:") + count_text("runtime error:"), 0U);
  if (!::testing::Test::HasFailure() && std::uncaught_exceptions() == 0) return;

  std::cerr << "--- output of " << ::testing::PrintToString(command_) << '\n';
  constexpr std::size_t max_repeats = 3;
  std::map<std::string, std::size_t> repeats;
  for (const std::string& line : lines_) {
    const std::size_t seen = ++repeats[line];
    if (seen == 1) repeats = {{line, 1}};
    if (seen <= max_repeats) std::cerr << line << '\n';
  }
}

void Demo::read_output(const std::stop_token& stop) {
  while (!process_.output_ended()) {
    std::optional<std::string> line = process_.read_line(100ms);
    if (!line && stop.stop_requested()) break;
    const std::lock_guard lock(mutex_);
    if (line) lines_.push_back(std::move(*line));
    changed_.notify_all();
  }
  const std::lock_guard lock(mutex_);
  ended_ = true;
  changed_.notify_all();
}

Demo::Mark Demo::await_match(const std::string& text, bool whole, Mark from, Where where) {
  Mark next = from;
  const auto found = [&] {
    for (; next < lines_.size(); ++next) {
      if (whole ? lines_[next] == text : lines_[next].find(text) != std::string::npos) return true;
    }
    return false;
  };
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, patience, [&] { return found() || ended_; });
  if (!found()) give_up((ended_ ? "the demo ended without: " : "no line with: ") + text, where);
  return next + 1;
}

Demo::Mark Demo::await(const std::string& line, Mark from, int times, Where where) {
  for (int i = 0; i < times; ++i) from = await_match(line, true, from, where);
  return from;
}

std::string Demo::await_text(const std::string& text, Where where) {
  const Mark after = await_match(text, false, 0, where);
  const std::lock_guard lock(mutex_);
  return lines_[after - 1];
}

pid_t Demo::pid_of(int rank, Where where) {
  const std::string prefix = "PID for rank " + std::to_string(rank) + " is ";
  const pid_t pid = std::stoi(await_text(prefix, where).substr(prefix.size()));
  if (pid <= 1) give_up("that is no child's process id", where);
  return pid;
}

tools::ExitStatus Demo::await_exit(Where where) {
  {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, patience, [this] { return ended_; })) {
      give_up("the demo, or a process that it started, is still running", where);
    }
  }
  const std::optional<tools::ExitStatus> status = process_.wait_for(patience);
  if (!status) give_up("the demo is still running", where);
  return *status;
}

Demo::Mark Demo::mark() const {
  const std::lock_guard lock(mutex_);
  return lines_.size();
}

Words Demo::lines() const {
  const std::lock_guard lock(mutex_);
  return lines_;
}

std::size_t Demo::count(const std::string& line) const {
  const std::lock_guard lock(mutex_);
  return static_cast<std::size_t>(std::ranges::count(lines_, line));
}

std::size_t Demo::count_text(std::string_view text) const {
  const std::lock_guard lock(mutex_);
  return static_cast<std::size_t>(std::ranges::count_if(
      lines_, [text](const std::string& line) { return line.find(text) != std::string::npos; }));
}

char state_of(pid_t pid) {
  std::ifstream status("/proc/" + std::to_string(pid) + "/status");
  for (std::string word; status >> word;) {
    if (word == "State:" && status >> word) return word.front();
  }
  return 0;
}

Duration cpu_time_of(pid_t pid) {
  clockid_t clock{};
  timespec time{};
  if (::clock_getcpuclockid(pid, &clock) != 0 || ::clock_gettime(clock, &time) != 0) {
    give_up("cannot read the processor time of process " + std::to_string(pid));
  }
  return std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec);
}

}  // namespace manyworld::test
