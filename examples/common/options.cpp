// Parses and checks the demos' command line.
#include "common/options.hpp"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <random>
#include <string_view>

#include "common/output.hpp"
#include "text/arguments.hpp"
#include "text/token_check.hpp"

namespace demo {
namespace {

using mw::tools::is_loopback;
using mw::tools::refuse;
using mw::tools::to_duration;
using mw::tools::to_integer;
using mw::tools::to_number;
using mw::tools::usage_status;

constexpr int max_size = 4096;
constexpr std::string_view world_prefix = "world";

/// The flags as text. They are converted here and not by CLI11, which would read 010 as eight and
/// let "nan" through a range check.
struct Flags {
  std::string backend;
  std::string size;
  std::string addr = "127.0.0.1";
  std::string port = std::to_string(mw::default_port);
  bool multihost = false;
  bool one_machine = false;
  bool chaos = false;
  std::optional<std::string> rank, interval, bytes, duration, timeout, faults, seed, chaos_sender;
  std::vector<std::string> worlds;
};

void require(bool condition, const std::string& complaint) {
  if (!condition) throw CLI::ValidationError(complaint);
}

mw::Backend to_backend(const std::string& text) {
  try {
    return mw::parse_backend(text);
  } catch (const mw::Exception& exception) {
    throw CLI::ValidationError("--backend", exception.what());
  }
}

/// The library checks the rest of the address.
std::string to_address(const std::string& text, int port) {
  const std::string host = mw::tools::to_host("--addr", text, "--port");
  const bool bare_ipv6 = host.find(':') != std::string::npos && !host.starts_with('[');
  return (bare_ipv6 ? "[" + host + "]" : host) + ":" + std::to_string(port);
}

std::vector<WorldInfo> to_worlds(const std::vector<std::string>& texts) {
  std::vector<WorldInfo> worlds;
  for (const std::string& text : texts) {
    const std::size_t comma = text.find(',');
    const std::optional<int> index = to_number<int>(text.substr(0, comma));
    const std::optional<int> rank = to_number<int>(text.substr(comma + 1));
    if (comma == std::string::npos || !index || !rank || *index < 0) {
      refuse("--worldinfo", text, "give INDEX,RANK, such as 2,1 for the sender of world2");
    }
    if (*rank != 0 && *rank != 1) {
      refuse("--worldinfo", text,
             "the rank is out of range: give 0 for the world's leader or 1 for its sender");
    }
    if (std::ranges::find(worlds, *index, &WorldInfo::index) != worlds.end()) {
      refuse("--worldinfo", text, world_name(*index) + " is given twice");
    }
    worlds.push_back({.index = *index, .rank = *rank});
  }
  return worlds;
}

void declare_flags(CLI::App& app, Program program, Flags& flags) {
  app.option_defaults()->take_last();
  const auto option = [&app](const char* name, auto& text, const char* type, const char* help) {
    return app
        .add_option_function<std::string>(
            name, [&text](const std::string& value) { text = value; }, help)
        ->type_name(type);
  };
  option("--backend", flags.backend, "NAME", "auto, tcp, gloo, or nccl for tensors on GPUs")
      ->default_str(flags.backend);
  option("--worldsize", flags.size, "N", "Processes, the leader included")->default_str(flags.size);
  option("--addr", flags.addr, "HOST", "The leader's host name or IP")->default_str(flags.addr);
  option("--port", flags.port, "PORT", "The leader's port")->default_str(flags.port);
  app.add_flag("--multihost,!--no-multihost", flags.multihost,
               "Run only the rank given by --rank, or start them all (the default)");
  option("--rank", flags.rank, "N", "With --multihost: 0 is the leader, the others send");
  app.add_flag("--one-machine", flags.one_machine,
               "With --multihost: all ranks are here, so they need no token, and may share a\n"
               "GPU. A loopback --addr implies it");
  option("--interval", flags.interval, "SECONDS", "Between sends; 0 is flat out")->default_str("2");
  option("--bytes", flags.bytes, "N", "Tensor size, such as 4096 or 4MiB")->default_str("4");
  option("--duration", flags.duration, "SECONDS", "Leave after this long, not only on Ctrl-C");
  option("--timeout", flags.timeout, "SECONDS",
         "The watchdog's: a peer that is silent for this long is lost")
      ->default_str("2");
  app.add_flag("--nccl_async_error_handle_cleanup,!--no-nccl_async_error_handle_cleanup")
      ->description("Accepted from scripts written for torch; clean-up is always on");
  if (program != Program::multi_world) return;

  app.add_option("--worldinfo", flags.worlds,
                 "Run one process in just these worlds, as leader (0) or sender (1); repeatable")
      ->type_name("INDEX,RANK")
      ->take_all();
  app.add_flag("--chaos", flags.chaos,
               "Kill, freeze and restart senders, and check every message.\n"
               "Its defaults are --interval 0.005 --bytes 256KiB --duration 10");
  option("--faults", flags.faults, "N", "With --chaos: this many faults, at random moments");
  option("--seed", flags.seed, "N", "With --faults: repeat the schedule of an earlier run");
  option("--chaos-sender", flags.chaos_sender, "N", "")->group("");
}

void check_combination(const Flags& flags) {
  const bool has_worlds = !flags.worlds.empty();
  require(!flags.chaos || !(flags.multihost || flags.rank || has_worlds),
          "--chaos starts all ranks itself: drop --multihost, --rank and --worldinfo");
  require(!flags.faults || flags.chaos, "--faults needs --chaos");
  require(!flags.seed || flags.faults, "--seed needs --faults N");
  require(!flags.rank || !has_worlds, "--worldinfo already names the ranks: drop --rank");
  require(!flags.rank || flags.multihost, "--rank needs --multihost, which runs just that rank");
  require(!flags.multihost || flags.rank || has_worlds, "--multihost needs --rank N");
}

Options to_options(Program program, const Flags& flags) {
  check_combination(flags);
  Options options;
  options.program = program;
  options.backend = to_backend(flags.backend);
  // Chaos needs one sender to kill and another to freeze.
  options.size = to_integer("--worldsize", flags.size, flags.chaos ? 3 : 2, max_size);
  options.address = to_address(flags.addr, to_integer("--port", flags.port, 1, 65535));
  if (flags.rank) options.rank = to_integer("--rank", *flags.rank, 0, options.size - 1);
  options.worlds = to_worlds(flags.worlds);
  const bool starts_all = !options.rank && options.worlds.empty();
  options.one_machine = flags.one_machine || starts_all || is_loopback(options.address);

  options.chaos = flags.chaos;
  if (flags.faults) {
    constexpr int max_seed = std::numeric_limits<int>::max();
    options.faults = to_integer("--faults", *flags.faults, 1, 1'000'000);
    options.seed = flags.seed
                       ? static_cast<unsigned>(to_integer("--seed", *flags.seed, 0, max_seed))
                       : std::random_device()() % max_seed;
  }
  if (flags.chaos_sender) {
    options.chaos_sender = to_integer("--chaos-sender", *flags.chaos_sender, 1, options.size - 1);
  }
  options.interval =
      to_duration("--interval", flags.interval.value_or(flags.chaos ? "0.005" : "2"), "0");
  options.bytes =
      mw::tools::to_bytes("--bytes", flags.bytes.value_or(flags.chaos ? "256KiB" : "4"));
  if (flags.duration || (flags.chaos && !flags.faults)) {
    options.duration = to_duration("--duration", flags.duration.value_or("10"), "0.001");
  }
  if (flags.timeout) options.timeout = to_duration("--timeout", *flags.timeout, "0.01");

  if (const std::size_t over = options.bytes % sizeof(float); over != 0 && !flags.chaos) {
    options.bytes += sizeof(float) - over;
    print_stderr_line("--bytes is rounded up to " + std::to_string(options.bytes) +
                      ", for whole float32s");
  }
  return options;
}

}  // namespace

std::variant<Options, int> parse_options(Program program, int argc, char** argv) {
  const bool single = program == Program::single_world;
  CLI::App app(single ? "One world, in which rank 0 receives from each other rank in turn."
                      : "A leader that shares worldN with each sender N, and receives from any.",
               single ? "single_world" : "multi_world");
  Flags flags;
  flags.backend = single ? "gloo" : "auto";
  flags.size = single ? "2" : "3";
  declare_flags(app, program, flags);
  try {
    app.parse(argc, argv);
    Options options = to_options(program, flags);
    options.command.assign(argv, argv + argc);
    std::erase(options.command, "--no-multihost");
    // The ranks that this process starts get --multihost, and could not tell otherwise.
    if (options.one_machine && !flags.one_machine && !is_loopback(options.address)) {
      options.command.emplace_back("--one-machine");
    }
    return options;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : usage_status;
  } catch (const mw::tools::BadArgument& error) {
    app.exit(CLI::ValidationError(error.what()));
    return usage_status;
  }
}

mw::WorldOptions world_options(const Options& options, const std::string& name, int rank,
                               int size) {
  mw::WorldOptions world{.name = name,
                         .rank = rank,
                         .size = size,
                         .address = options.address,
                         .backend = options.backend,
                         .timeout = options.timeout};
  // Small tensors would otherwise travel with their header, and never see Gloo.
  if (options.backend == mw::Backend::gloo) world.inline_limit = 0;
  if (options.backend == mw::Backend::nccl) {
    world.device = options.device;
    world.connect_early = true;
  }
  return world;
}

std::string world_name(int index) { return std::string(world_prefix) + std::to_string(index); }

int world_index(const std::string& name) { return std::stoi(name.substr(world_prefix.size())); }

}  // namespace demo
