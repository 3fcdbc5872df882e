// The program behind DrivenProcess. It runs one command per line of input, and answers each with
// `ok NUMBER` or `error CODE RANK "WORLD" "CAUSE"`.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <map>
#include <optional>
#include <sstream>
#include <utility>

#include "support/every_collective.hpp"
#include "support/first_word.hpp"
#include "support/gpus.hpp"
#include "support/payloads.hpp"
#include "support/sockets.hpp"
#include "support/usage.hpp"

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

std::int64_t count_fetched_worlds(std::istream& arguments) {
  const auto address = read<std::string>(arguments);
  FetchOptions options{.timeout = patience};
  arguments >> std::quoted(options.socket_directory);
  return std::ssize(fetch_status(address, options).value().worlds);
}

/// Opens connections to a loopback port, which stay until the process ends and say nothing.
void connect_idly(std::istream& arguments) {
  static std::vector<Socket> idle;
  const int port = read<int>(arguments);
  for (int count = read<int>(arguments); count > 0; --count) idle.push_back(Socket::dial(port));
}

class Interpreter {
 public:
  /// Returns the answer, or throws Exception with the error of an operation.
  std::int64_t run(const std::string& command, std::istream& arguments) {
    std::optional<std::int64_t> answer = run_world_command(command, arguments);
    if (!answer) answer = run_message_command(command, arguments);
    if (!answer) answer = run_collective_command(command, arguments);
    if (!answer) answer = run_process_command(command, arguments);
    if (!answer) give_up("unknown command: " + command);
    return *answer;
  }

 private:
  // Each of these four returns nothing if the command is not one of its own.

  std::optional<std::int64_t> run_world_command(const std::string& command,
                                                std::istream& arguments) {
    if (command == "gpu_route_encrypted")
      return world_.status().peers.at(0).gpu_route_encrypted ? 1 : 0;
    if (command == "losses") return count_losses();
    if (command == "is_refused") return is_refused(arguments) ? 1 : 0;
    if (command == "link") return static_cast<int>(peer_status(arguments).link);
    if (command == "link_encrypted") return peer_status(arguments).link_encrypted ? 1 : 0;

    if (command == "join") {
      join(arguments);
    } else if (command == "use") {
      world_ = manager_.find(read<std::string>(arguments));
    } else if (command == "ready") {
      world_.wait_ready().wait().value();
    } else if (command == "await_channels") {
      until([this] { return world_.status().peers.at(0).channels_connected; });
    } else if (command == "evict") {
      world_.evict(read<int>(arguments)).value();
    } else if (command == "leave") {
      world_.leave().wait().value();
    } else if (command == "closed") {
      until([this] { return world_.status().closed.has_value(); });
      throw Exception(world_.status().closed.value_or(Error{}));
    } else {
      return std::nullopt;
    }
    return 0;
  }

  std::optional<std::int64_t> run_message_command(const std::string& command,
                                                  std::istream& arguments) {
    if (command == "receive") return number_in(world_.recv(read<int>(arguments)).wait().value());
    if (command == "received") return number_in(receives_.at(world_.name()).wait().value());
    if (command == "arrived") return written_per_mille(last_buffer_);
    if (command == "first_word") return first_word(last_buffer_);
    if (command == "echo") return echo(read<int>(arguments));

    if (command == "send") {
      send(arguments).wait().value();
    } else if (command == "post") {
      unfinished_.push_back(send(arguments));
    } else if (command == "post_receive") {
      post_receive(arguments);
    } else if (command == "finish") {
      for (Work<void>& work : std::exchange(unfinished_, {})) work.wait().value();
    } else {
      return std::nullopt;
    }
    return 0;
  }

  std::optional<std::int64_t> run_collective_command(const std::string& command,
                                                     std::istream& arguments) {
    if (command == "summed") return await_sum();

    if (command == "every_collective") {
      check_every_collective(world_, device_);
    } else if (command == "every_collective_of") {
      check_every_collective(world_, device_, read<std::int64_t>(arguments));
    } else if (command == "post_sum") {
      const auto value = read<float>(arguments);
      summand_ = on_device(Tensor::full({read<std::int64_t>(arguments)}, value));
      sum_ = world_.all_reduce(summand_);
    } else if (command == "cancel_sum") {
      sum_.cancel();
    } else if (command == "regroup") {
      unfinished_.push_back(world_.regroup());
    } else {
      return std::nullopt;
    }
    return 0;
  }

  static std::optional<std::int64_t> run_process_command(const std::string& command,
                                                         std::istream& arguments) {
    if (command == "forbid_memfd") return forbid_memfd() ? 1 : 0;
    if (command == "fork") return fork_lingering_child();
    if (command == "has_loaded") return mapping_count(read<std::string>(arguments)) > 0 ? 1 : 0;
    if (command == "fetch_status") return count_fetched_worlds(arguments);
    if (command == "gpu_count") return gpu_count().value();
    if (command == "load_gpus") return load_gpus();
    if (command == "gauge") return read_double(read<std::string>(arguments));

    if (command == "set") {
      const auto setting = read<std::string>(arguments);
      set_double(setting, read<std::int64_t>(arguments));
    } else if (command == "become_user") {
      if (::setuid(read<uid_t>(arguments)) != 0) give_up("cannot become another user");
    } else if (command == "connect_idly") {
      connect_idly(arguments);
    } else if (command == "warm_up") {
      warm_up(cuda(read<int>(arguments))).value();
    } else if (command == "exit") {
      std::exit(0);
    } else if (command == "_exit") {
      ::_exit(0);
    } else {
      return std::nullopt;
    }
    return 0;
  }

  /// Nobody may ever wait for a posted operation, so a wrong rank would otherwise go unseen.
  int read_other_rank(std::istream& arguments) const {
    const int rank = read<int>(arguments);
    if (rank == world_.rank()) give_up("the test named the process's own rank");
    return rank;
  }

  PeerStatus peer_status(std::istream& arguments) const {
    const int rank = read_other_rank(arguments);
    for (const PeerStatus& peer : world_.status().peers) {
      if (peer.rank == rank) return peer;
    }
    give_up("status() does not list that rank");
  }

  [[nodiscard]] std::int64_t count_losses() const {
    std::uint64_t losses = 0;
    for (const PeerStatus& peer : world_.status().peers) losses += peer.counters.losses;
    return static_cast<std::int64_t>(losses);
  }

  /// Waits until the current world is ready, or is not for a reason that contains the text.
  bool is_refused(std::istream& arguments) const {
    std::string text;
    arguments >> std::quoted(text);
    WorldStatus status;
    until([&] {
      status = world_.status();
      return status.ready || status.reason.find(text) != std::string::npos;
    });
    return !status.ready;
  }

  void join(std::istream& arguments) {
    WorldOptions options;
    arguments >> std::quoted(options.name) >> options.rank >> options.size >> options.address;
    options.backend = parse_backend(read<std::string>(arguments));
    options.timeout = Duration(read<Duration::rep>(arguments));
    if (const Duration limit(read<Duration::rep>(arguments)); limit != Duration::zero()) {
      options.transfer_timeout = limit;
    }
    arguments >> options.inline_limit >> options.shared_memory >> options.connect_early;
    if (const int index = read<int>(arguments); index >= 0) options.device = cuda(index);
    arguments >> std::quoted(options.socket_directory);
    world_ = manager_.join(options);
    device_ = options.device.value_or(Device{});
  }

  Work<void> send(std::istream& arguments) {
    const int destination = read_other_rank(arguments);
    const int number = read<int>(arguments);
    const auto bytes = read<std::size_t>(arguments);
    const Tensor tensor = bytes > large ? mapped(bytes) : blank(bytes);
    write_pattern(tensor.bytes(), number);
    return world_.send(on_device(tensor), destination, {.tag = read<Tag>(arguments)});
  }

  void post_receive(std::istream& arguments) {
    const int source = read_other_rank(arguments);
    const auto bytes = read<std::int64_t>(arguments);
    last_buffer_ = device_ == Device{}
                       ? mapped(static_cast<std::size_t>(bytes))
                       : gpu_tensors_.emplace_back(Tensor::empty({bytes}, uint8, device_));
    receives_[world_.name()] = world_.recv_into(last_buffer_, source);
  }

  /// Sends a message back as it came, and returns how many of its tensors were on the GPU.
  std::int64_t echo(int rank) {
    const Message message = world_.recv(rank).wait().value();
    unfinished_.push_back(world_.send(message.tensors, rank));
    return std::ranges::count_if(message.tensors,
                                 [](const Tensor& tensor) { return tensor.device() != Device{}; });
  }

  /// Returns the value that every element of the posted sum has.
  std::int64_t await_sum() {
    sum_.wait().value();
    const Tensor result = summand_.to({});
    const auto [least, most] = std::ranges::minmax(result.values<float>());
    if (least != most) give_up("the sum's elements differ");
    return static_cast<std::int64_t>(least);
  }

  Tensor on_device(const Tensor& tensor) {
    return device_ == Device{} ? tensor : gpu_tensors_.emplace_back(tensor.to(device_));
  }

  /// Kept until the end: freeing one waits for the device, where a test may have stalled a
  /// transfer.
  std::vector<Tensor> gpu_tensors_;
  WorldManager manager_{{.log_level = LogLevel::error}};
  World world_;
  Device device_;
  /// The sends and regroups that "finish" waits for.
  std::vector<Work<void>> unfinished_;
  Tensor last_buffer_;
  /// The posted receive of each world, by name.
  std::map<std::string, Work<Message>> receives_;
  Tensor summand_;
  Work<void> sum_;
};

}  // namespace
}  // namespace manyworld::test

int main() {
  manyworld::test::Interpreter interpreter;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::string command;
    words >> command;
    try {
      const std::int64_t answer = interpreter.run(command, words);
      std::cout << "ok " << answer << std::endl;
    } catch (const manyworld::Exception& exception) {
      const manyworld::Error& error = exception.error();
      std::cout << "error " << static_cast<int>(error.code) << ' ' << error.rank << ' '
                << std::quoted(error.world) << ' ' << std::quoted(error.cause) << std::endl;
    }
  }
}
