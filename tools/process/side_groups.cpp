// Finds a child's side groups in /proc, and signals and reaps them.
#include "process/side_groups.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

namespace manyworld::tools {
namespace {

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  std::error_code gone;
  std::filesystem::directory_iterator thread("/proc/" + std::to_string(parent) + "/task", gone);
  for (; thread != std::filesystem::directory_iterator(); thread.increment(gone)) {
    std::ifstream list(thread->path() / "children");
    for (pid_t child = 0; list >> child;) children.push_back(child);
  }
  return children;
}

/// The groups of these processes and of their descendants, within this process's session.
std::set<pid_t> groups_from(std::vector<pid_t> processes) {
  // The /proc of another PID namespace gives the same numbers to other processes.
  std::error_code missing;
  if (std::filesystem::read_symlink("/proc/self", missing) != std::to_string(::getpid())) return {};
  std::set<pid_t> groups;
  while (!processes.empty()) {
    const pid_t process = processes.back();
    processes.pop_back();
    const pid_t group = ::getpgid(process);
    if (group <= 0 || group == ::getpgrp() || ::getsid(process) != ::getsid(0)) continue;
    groups.insert(group);
    for (const pid_t child : children_of(process)) processes.push_back(child);
  }
  return groups;
}

/// Whether this process is the parent of a member. Until it reaps that, the number stays taken.
bool is_adopted(pid_t group) {
  siginfo_t info{};
  return ::waitid(P_PGID, static_cast<id_t>(group), &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

}  // namespace

void SideGroups::signal(pid_t main_group, int number) {
  std::vector<pid_t> roots = children_of(::getpid());
  std::erase_if(roots, [&](pid_t child) {
    const pid_t group = ::getpgid(child);
    return group != main_group && !contains(group);
  });
  for (const pid_t group : groups_from(std::move(roots))) {
    if (group == main_group) continue;
    std::set<int>& owed = owed_signals_[group];
    if (number == SIGKILL || number == SIGSTOP || number == SIGCONT) {
      ::kill(-group, number);
    } else {
      owed.insert(number);
    }
  }
}

SideGroups::Reaped SideGroups::reap() {
  // A group that has ended gives its number up, which another rank may get.
  std::erase_if(owed_signals_,
                [](const auto& entry) { return ::kill(-entry.first, 0) != 0 && errno == ESRCH; });
  Reaped result;
  for (auto& [group, owed] : owed_signals_) {
    if (!is_adopted(group)) continue;
    for (const int number : std::exchange(owed, {})) ::kill(-group, number);
    int raw = 0;
    pid_t reaped = 0;
    while ((reaped = ::waitpid(-group, &raw, WNOHANG)) > 0) result.last_status = raw;
    result.any_left = result.any_left || reaped == 0;
  }
  return result;
}

}  // namespace manyworld::tools
