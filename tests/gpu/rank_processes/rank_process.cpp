// Implements RankProcess.
#include "rank_process.hpp"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <deque>
#include <mutex>
#include <string>
#include <system_error>

namespace rank_processes {
namespace {

struct IdleProcesses {
  std::mutex mutex;
  std::deque<int> sockets;
};

/// Never destroyed, since the library's threads outlive `main`.
IdleProcesses& idle_processes() {
  static auto* const idle = new IdleProcesses;
  return *idle;
}

std::string program_beside_this_library() {
  Dl_info library{};
  ::dladdr(reinterpret_cast<void*>(&idle_processes), &library);
  const std::string path = library.dli_fname;
  return path.substr(0, path.rfind('/')) + "/manyworld_nccl_rank";
}

int start_process() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot make a socket");
  }
  std::string program = program_beside_this_library();
  const std::array<char*, 2> argv{program.data(), nullptr};
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  pid_t pid = 0;
  const int error = ::posix_spawn(&pid, argv[0], &actions, nullptr, argv.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  ::close(ends[1]);
  if (error == 0) return ends[0];
  ::close(ends[0]);
  throw std::system_error(error, std::generic_category(), "cannot start " + program);
}

}  // namespace

RankProcess::RankProcess() {
  IdleProcesses& idle = idle_processes();
  const std::lock_guard lock(idle.mutex);
  if (idle.sockets.empty()) idle.sockets.push_back(start_process());
  socket_ = idle.sockets.front();
  idle.sockets.pop_front();
}

RankProcess::~RankProcess() {
  IdleProcesses& idle = idle_processes();
  const std::lock_guard lock(idle.mutex);
  idle.sockets.push_back(socket_);
}

}  // namespace rank_processes
