// A member whose sockets outlive it, as a large process's do, only for longer.
//
// Its arguments are an address, a backend and a number of worlds. It answers each command with
// "ok".
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <manyworld/manyworld.hpp>

namespace {

using namespace manyworld;

/// The C library's fork would run the hook that closes them. The child lasts as long as our input.
void let_a_child_keep_the_sockets() {
  if (syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) != 0) return;
  pollfd input{.fd = STDIN_FILENO, .events = POLLRDHUP, .revents = 0};
  syscall(SYS_ppoll, &input, 1, nullptr, nullptr, 0);
  syscall(SYS_exit_group, 0);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  WorldManager manager({.log_level = LogLevel::off});
  WorldOptions options{.rank = 1,
                       .size = 2,
                       .address = argv[1],
                       .backend = parse_backend(argv[2]),
                       .timeout = std::chrono::hours(1)};
  std::vector<World> worlds(std::stoul(argv[3]));
  for (std::size_t i = 0; i < worlds.size(); ++i) {
    options.name = std::to_string(i);
    worlds[i] = manager.join(options);
  }
  for (std::string command; std::cin >> command;) {
    if (command == "keep") {
      let_a_child_keep_the_sockets();
    } else if (command == "leave") {
      worlds.front().leave().wait().value();
    } else if (command == "send") {
      int count = 0;
      std::cin >> count;
      for (int i = 0; i < count; ++i) worlds.front().send(Tensor::full({64}, i), 0).wait().value();
    } else if (command == "die") {
      std::raise(SIGKILL);
    } else {
      return 2;
    }
    std::cout << "ok" << std::endl;
  }
}
