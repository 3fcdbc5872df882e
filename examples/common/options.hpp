// The demos' command line.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "manyworld/options.hpp"

namespace demo {

namespace mw = manyworld;

enum class Program { single_world, multi_world };

/// One `--worldinfo`: a place in world`index`, as its leader (rank 0) or its sender (rank 1).
struct WorldInfo {
  int index = 0;
  int rank = 0;
};

struct Options {
  Program program = Program::single_world;
  /// The command line that was typed, as the ranks that this process starts need it.
  std::vector<std::string> command;

  mw::Backend backend = mw::Backend::automatic;
  /// The number of processes, the leader included.
  int size = 0;
  /// `--addr` and `--port` together.
  std::string address;
  /// Set if this process runs one rank, and unset if it starts them all.
  std::optional<int> rank;
  std::vector<WorldInfo> worlds;
  /// Whether all ranks are known to run on this machine.
  bool one_machine = false;
  /// Where this process keeps its tensors. `run_main` sets it.
  mw::Device device;

  mw::Duration interval{};
  /// A whole number of float32 elements, except with `--chaos`.
  std::size_t bytes = 0;
  std::optional<mw::Duration> duration;
  std::optional<mw::Duration> timeout;

  bool chaos = false;
  /// How many random faults to inject. Unset means one kill and one freeze at fixed times.
  std::optional<int> faults;
  std::uint64_t seed = 0;
  /// Set in the senders that `--chaos` starts.
  std::optional<int> chaos_sender;
};

/// The options; or the exit status, after help or an error has been printed.
std::variant<Options, int> parse_options(Program program, int argc, char** argv);

/// What the command line means for one world.
mw::WorldOptions world_options(const Options& options, const std::string& name, int rank, int size);

/// The name of the world that sender `index` shares with the leader in `multi_world`.
std::string world_name(int index);
/// The inverse of `world_name`.
int world_index(const std::string& name);

}  // namespace demo
