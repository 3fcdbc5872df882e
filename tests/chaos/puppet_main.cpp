// The program behind Puppet: a member that runs one command per line of input and answers each.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <sstream>

#include "support/payloads.hpp"

namespace manyworld::test {
namespace {

template <class T>
T read(std::istream& arguments) {
  T value{};
  if (!(arguments >> value)) give_up("an argument is missing");
  return value;
}

/// Makes memfd_create fail in every thread, as a container's seccomp profile may.
bool forbid_memfd() {
  std::array<sock_filter, 4> rules{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_memfd_create, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{rules.size(), rules.data()};
  return ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         ::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) == 0;
}

/// Forks a child that lives until the test closes this program's input.
int fork_lingering_child() {
  const pid_t child = ::fork();
  if (child != 0) return child;
  pollfd input{.fd = STDIN_FILENO, .events = POLLRDHUP, .revents = 0};
  ::poll(&input, 1, static_cast<int>(2 * patience / 1ms));
  ::_exit(0);
}

class Performer {
 public:
  /// Returns the answer, or throws Exception with the error of an operation.
  int run(const std::string& command, std::istream& arguments) {
    if (command == "receive") return receive(arguments);
    if (command == "arrived") return written_per_mille(buffer_);
    if (command == "closed") return await_closed();
    if (command == "forbid_memfd") return forbid_memfd() ? 1 : 0;
    if (command == "fork") return fork_lingering_child();

    if (command == "join") {
      join(arguments);
    } else if (command == "ready") {
      world_.wait_ready().wait().value();
    } else if (command == "send") {
      send(arguments).wait().value();
    } else if (command == "post") {
      sends_.push_back(send(arguments));
    } else if (command == "post_receive") {
      const int source = read<int>(arguments);
      buffer_ = mapped(read<std::size_t>(arguments));
      receive_ = world_.recv_into(buffer_, source);
    } else if (command == "finish") {
      for (Work<void>& work : std::exchange(sends_, {})) work.wait().value();
    } else if (command == "leave") {
      world_.leave().wait().value();
    } else if (command == "exit") {
      std::exit(0);
    } else if (command == "_exit") {
      ::_exit(0);
    } else {
      give_up("unknown command: " + command);
    }
    return 0;
  }

 private:
  void join(std::istream& arguments) {
    WorldOptions options;
    arguments >> std::quoted(options.name) >> options.rank >> options.size >> options.address;
    options.backend = parse_backend(read<std::string>(arguments));
    options.timeout = Duration(read<Duration::rep>(arguments));
    options.inline_limit = read<std::size_t>(arguments);
    if (const Duration limit(read<Duration::rep>(arguments)); limit != Duration::zero()) {
      options.transfer_timeout = limit;
    }
    world_ = manager_.join(options);
  }

  Work<void> send(std::istream& arguments) {
    const int destination = read<int>(arguments);
    const int number = read<int>(arguments);
    const auto bytes = read<std::size_t>(arguments);
    const Tensor tensor = bytes > large ? mapped(bytes) : blank(bytes);
    write_pattern(tensor.bytes(), number);
    return world_.send(tensor, destination, {.tag = read<Tag>(arguments)});
  }

  int receive(std::istream& arguments) {
    return number_in(world_.recv(read<int>(arguments)).wait().value());
  }

  int await_closed() {
    until([this] { return world_.status().closed.has_value(); });
    throw Exception(world_.status().closed.value_or(Error{}));
  }

  WorldManager manager_{{.log_level = LogLevel::error}};
  World world_;
  std::vector<Work<void>> sends_;
  Tensor buffer_;
  Work<Message> receive_;
};

}  // namespace
}  // namespace manyworld::test

int main() {
  manyworld::test::Performer performer;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::string command;
    words >> command;
    try {
      const int answer = performer.run(command, words);
      std::cout << "ok " << answer << std::endl;
    } catch (const manyworld::Exception& exception) {
      const manyworld::Error& error = exception.error();
      std::cout << "error " << static_cast<int>(error.code) << ' ' << error.rank << ' '
                << std::quoted(error.world) << ' ' << std::quoted(error.cause) << std::endl;
    }
  }
}
