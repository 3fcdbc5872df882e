// The command line that the short examples share.
#include "launch.hpp"

#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstdlib>
#include <list>

#include "core/environment.hpp"
#include "process/child.hpp"
#include "process/scratch.hpp"
#include "text/arguments.hpp"
#include "text/token_check.hpp"

namespace basics {
namespace {

using namespace std::chrono_literals;
namespace tools = manyworld::tools;

/// Returns when all have succeeded. The first failure ends the others, which might wait for it.
void fork_ranks(int size, const std::string& init_method) {
  const tools::Port free_port;
  tools::ChildOptions options{.argv = {tools::own_executable(), "--init_method", init_method},
                              .environment = {{"WORLD_SIZE", std::to_string(size)},
                                              {"LOCAL_WORLD_SIZE", std::to_string(size)}},
                              .capture = tools::Capture::nothing};
  const auto by_default = [&](const char* variable, const std::string& value) {
    const char* given = std::getenv(variable);
    if (given == nullptr || *given == '\0') options.environment[variable] = value;
  };
  by_default("MASTER_ADDR", "127.0.0.1");
  by_default("MASTER_PORT", std::to_string(free_port.number()));

  std::list<std::pair<int, tools::Child>> running;
  for (int rank = 0; rank < size; ++rank) {
    options.environment["RANK"] = options.environment["LOCAL_RANK"] = std::to_string(rank);
    running.emplace_back(rank, options);
  }
  while (!running.empty()) {
    running.remove_if([](auto& entry) {
      const auto status = entry.second.wait_for(5ms);
      if (!status || status->success()) return status.has_value();
      throw std::runtime_error("rank " + std::to_string(entry.first) + " " + to_string(*status));
    });
  }
}

/// Throws if the launcher says that some ranks are on other machines, and there is no token.
void require_token_if_needed(const manyworld::WorldOptions& options) {
  using manyworld::detail::variable;
  const int here = tools::to_number<int>(variable("LOCAL_WORLD_SIZE")).value_or(options.size);
  if (here >= options.size || tools::is_loopback(variable("MASTER_ADDR") + ":")) return;
  if (const auto missing = tools::missing_token()) throw std::runtime_error(*missing);
}

}  // namespace

int launch(int argc, char** argv, const char* description,
           void (*example)(const manyworld::WorldOptions& options)) {
  manyworld::StartupOptions given{.init_method = "env://"};
  int forks = 0;
  CLI::App app(description);
  app.add_option("--init_method,--init-method", given.init_method,
                 "env://, tcp://HOST:PORT or file://PATH")
      ->capture_default_str();
  auto* rank = app.add_option("--rank", given.rank, "In place of RANK");
  auto* size = app.add_option("--world_size,--world-size", given.size, "In place of WORLD_SIZE");
  app.add_option("--ws", forks, "Start this many ranks on this machine")
      ->check(CLI::Range(1, 256))
      ->excludes(rank, size);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (forks != 0) return report_errors([&] { fork_ranks(forks, given.init_method); });

  manyworld::WorldOptions options;
  if (report_errors([&] { options = manyworld::options_from_env(given); }) == 0) {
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
