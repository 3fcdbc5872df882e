// The command line that the short examples share.
#include "launch.hpp"

#include <getopt.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <stdexcept>

#include "own_copy.hpp"

namespace basics {
namespace {

constexpr const char* usage = R"(
  --init_method URL   env:// (the default), tcp://HOST:PORT or file://PATH
  --rank R            in place of RANK
  --world_size N      in place of WORLD_SIZE
  --ws N              start N ranks on this machine
)";

struct Flags {
  manyworld::StartupOptions startup{.init_method = "env://"};
  int forks = 0;
  bool help = false;
};

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

int number(const std::string& flag, std::string_view text, int least, int most) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error == std::errc() && end == text.end() && value >= least && value <= most) return value;
  throw std::runtime_error(flag + " needs a whole number from " + std::to_string(least) + " to " +
                           std::to_string(most));
}

Flags parse_flags(int argc, char** argv) {
  const std::array<option, 8> known{{{"init_method", required_argument, nullptr, 'i'},
                                     {"init-method", required_argument, nullptr, 'i'},
                                     {"rank", required_argument, nullptr, 'r'},
                                     {"world_size", required_argument, nullptr, 's'},
                                     {"world-size", required_argument, nullptr, 's'},
                                     {"ws", required_argument, nullptr, 'w'},
                                     {"help", no_argument, nullptr, 'h'},
                                     {}}};
  Flags flags;
  for (int flag = 0; (flag = ::getopt_long(argc, argv, "h", known.data(), nullptr)) != -1;) {
    if (flag == 'i') flags.startup.init_method = optarg;
    if (flag == 'r') flags.startup.rank = number("--rank", optarg, 0, 4095);
    if (flag == 's') flags.startup.size = number("--world_size", optarg, 1, 4096);
    if (flag == 'w') flags.forks = number("--ws", optarg, 1, 256);
    if (flag == 'h') flags.help = true;
    if (flag == '?') throw std::runtime_error("--help lists the flags");
  }
  if (optind < argc) throw std::runtime_error("it takes only flags, which --help lists");
  if (flags.forks != 0 && (flags.startup.rank || flags.startup.size)) {
    throw std::runtime_error("--ws excludes --rank and --world_size");
  }
  return flags;
}

/// A free port. Its socket stays open, so that only rank 0, with SO_REUSEADDR, can take it.
int reserve_port() {
  const int holder = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in local{};
  local.sin_family = AF_INET;
  socklen_t size = sizeof local;
  auto* const address = reinterpret_cast<sockaddr*>(&local);
  const int on = 1;
  if (::bind(holder, address, size) != 0 || ::getsockname(holder, address, &size) != 0 ||
      ::setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot find a free port");
  }
  return ntohs(local.sin_port);
}

/// Returns when all have succeeded. The first failure ends the others, which might wait for it.
void fork_ranks(int size, const std::string& init_method) {
  const auto set = [](const char* name, int value) {
    ::setenv(name, std::to_string(value).c_str(), 1);
  };
  set("WORLD_SIZE", size);
  set("LOCAL_WORLD_SIZE", size);
  if (variable("MASTER_ADDR").empty()) ::setenv("MASTER_ADDR", "127.0.0.1", 1);
  if (variable("MASTER_PORT").empty()) set("MASTER_PORT", reserve_port());
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, the kernel would discard their statuses.

  std::map<int, OwnCopy> running;
  for (int rank = 0; rank < size; ++rank) {
    set("RANK", rank);
    set("LOCAL_RANK", rank);
    running.try_emplace(rank, std::vector<std::string>{"--init_method", init_method});
  }
  while (!running.empty()) {
    siginfo_t ended{};
    ::waitid(P_ALL, 0, &ended, WEXITED | WNOWAIT);
    const auto entry =
        std::ranges::find(running, ended.si_pid, [](auto& each) { return each.second.pid(); });
    if (entry == running.end()) {
      ::waitpid(ended.si_pid, nullptr, WNOHANG);  // It was inherited from before an exec.
    } else if (const int status = entry->second.wait(); status != 0) {
      throw std::runtime_error("rank " + std::to_string(entry->first) + " ended with status " +
                               std::to_string(status));
    } else {
      running.erase(entry);
    }
  }
}

/// Throws if the launcher says that some ranks are on other machines, and there is no token.
void require_token_if_needed(const manyworld::WorldOptions& options) {
  const std::string here = variable("LOCAL_WORLD_SIZE");
  const std::string master = variable("MASTER_ADDR");
  const std::string strangers = variable("MANYWORLD_ALLOW_STRANGERS");
  if (here.empty() || number("LOCAL_WORLD_SIZE", here, 1, 4096) >= options.size) return;
  if (master.starts_with("127.") || master == "localhost" || master == "::1") return;
  if (!variable("MANYWORLD_TOKEN").empty() || !variable("MANYWORLD_TOKEN_FILE").empty()) return;
  if (!strangers.empty() && strangers != "0" && strangers != "false") return;
  throw std::runtime_error(
      "ranks on several machines need a token: set MANYWORLD_TOKEN to the same secret on each, "
      "or MANYWORLD_TOKEN_FILE to a file that holds it");
}

}  // namespace

int launch(int argc, char** argv, const char* description,
           void (*example)(const manyworld::WorldOptions& options)) {
  Flags flags;
  if (report_errors([&] { flags = parse_flags(argc, argv); }) != 0) return 2;
  if (flags.help) return std::printf("%s\n%s", description, usage) > 0 ? 0 : 1;
  if (flags.forks != 0) {
    return report_errors([&] { fork_ranks(flags.forks, flags.startup.init_method); });
  }

  manyworld::WorldOptions options;
  if (report_errors([&] { options = manyworld::options_from_env(flags.startup); }) == 0) {
    return report_errors([&] {
      require_token_if_needed(options);
      example(options);
    });
  }
  if (argc == 1) std::fprintf(stderr, "With no launcher, try: %s --ws 2\n", argv[0]);
  return 2;
}

int report_errors(const std::function<void()>& body) {
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}

}  // namespace basics
