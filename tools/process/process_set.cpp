// Polls the ranks' pipes, and reaps the ranks.
#include "process/process_set.hpp"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <vector>

namespace manyworld::tools {
namespace {

using namespace std::chrono_literals;
using Clock = Child::Clock;

/// So that a rank that prints without pause starves neither the others nor the caller.
constexpr std::size_t bytes_per_turn = std::size_t{16} << 10U;
/// A descendant that left its rank's group can keep the pipes open, and go on writing.
constexpr std::size_t bytes_after_the_end = std::size_t{4} << 20U;
constexpr auto wait_after_the_end = 200ms;

}  // namespace

ProcessSet::~ProcessSet() { signal_all(SIGSTOP); }

Child& ProcessSet::add(int rank, Child child) {
  return running_.emplace(rank, std::move(child)).first->second;
}

Child* ProcessSet::find(int rank) {
  const auto found = running_.find(rank);
  return found == running_.end() ? nullptr : &found->second;
}

void ProcessSet::signal_all(int number) {
  for (auto& [rank, child] : running_) child.signal(number);
}

void ProcessSet::thaw_all() {
  for (auto& [rank, child] : running_) child.thaw();
}

void ProcessSet::pass_on_to_all(int number) {
  for (auto& [rank, child] : running_) child.pass_on(number);
}

void ProcessSet::ask_all_to_stop(int number) {
  for (auto& [rank, child] : running_) child.ask_to_stop(number);
}

void ProcessSet::reap_orphans() const {
  for (;;) {
    siginfo_t info{};
    if (::waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) return;
    const pid_t group = ::getpgid(info.si_pid);
    for (const auto& [rank, child] : running_) {
      // The next `poll` reaps it.
      if (!ending_.contains(rank) && (child.pid() == info.si_pid || child.reaps_group(group)))
        return;
    }
    ::waitpid(info.si_pid, nullptr, 0);
  }
}

std::map<int, ExitStatus> ProcessSet::poll(Clock::duration timeout, bool hold_output) {
  std::vector<pollfd> pipes;
  for (const auto& [rank, child] : running_) {
    if (hold_output && !ending_.contains(rank)) continue;
    for (const int pipe : child.output_descriptors()) {
      pipes.push_back({.fd = pipe, .events = POLLIN, .revents = 0});
    }
  }
  const auto wait = std::clamp<Clock::duration>(timeout, 0s, lines_left_ ? 0s : 60s);
  ::poll(pipes.data(), pipes.size(),
         static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(wait).count()));

  lines_left_ = false;
  std::map<int, ExitStatus> ended;
  for (auto& [rank, child] : running_) {
    if (const std::optional<ExitStatus> status = child.wait_for(0s)) {
      if (forward_last_lines(rank, child)) ended.emplace(rank, *status);
    } else if (!hold_output && forward_lines(rank, child, bytes_per_turn) >= bytes_per_turn) {
      lines_left_ = true;
    }
  }
  for (const auto& [rank, status] : ended) {
    running_.erase(rank);
    ending_.erase(rank);
  }
  return ended;
}

bool ProcessSet::forward_last_lines(int rank, Child& child) {
  const Clock::time_point now = Clock::now();
  LastLines& last =
      ending_.try_emplace(rank, LastLines{now + wait_after_the_end, bytes_after_the_end})
          .first->second;
  last.bytes_left -= std::min(last.bytes_left, forward_lines(rank, child, last.bytes_left));
  return child.output_ended() || last.bytes_left == 0 || now >= last.deadline;
}

std::size_t ProcessSet::forward_lines(int rank, Child& child, std::size_t byte_limit) {
  const Clock::time_point now = Clock::now();
  std::size_t in_all = 0;
  for (const Stream stream : {Stream::output, Stream::errors}) {
    std::size_t bytes = 0;
    while (bytes < byte_limit) {
      const std::optional<std::string> line =
          stream == Stream::output ? child.read_line(now) : child.read_error_line(now);
      if (!line) break;
      bytes += line->size() + 1;
      on_line_(rank, stream, *line);
    }
    in_all += bytes;
  }
  return in_all;
}

}  // namespace manyworld::tools
