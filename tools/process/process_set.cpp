// Polls the ranks' pipes, and reaps the ranks.
#include "process/process_set.hpp"

#include <poll.h>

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

std::map<int, ExitStatus> ProcessSet::poll(Clock::duration timeout) {
  std::vector<pollfd> pipes;
  for (const auto& [rank, child] : running_) {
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
      forward_lines(rank, child, Clock::now() + wait_after_the_end, bytes_after_the_end);
      ended.emplace(rank, *status);
    } else if (forward_lines(rank, child, Clock::now(), bytes_per_turn)) {
      lines_left_ = true;
    }
  }
  for (const auto& [rank, status] : ended) running_.erase(rank);
  return ended;
}

bool ProcessSet::forward_lines(int rank, Child& child, Clock::time_point deadline,
                               std::size_t byte_limit) {
  bool stopped_early = false;
  for (const Stream stream : {Stream::output, Stream::errors}) {
    std::size_t bytes = 0;
    while (bytes < byte_limit) {
      const std::optional<std::string> line =
          stream == Stream::output ? child.read_line(deadline) : child.read_error_line(deadline);
      if (!line) break;
      bytes += line->size() + 1;
      on_line_(rank, stream, *line);
    }
    stopped_early = stopped_early || bytes >= byte_limit;
  }
  return stopped_early;
}

}  // namespace manyworld::tools
