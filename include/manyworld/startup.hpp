// A world's options from an init method and the launcher's environment, as in torch.distributed.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "manyworld/options.hpp"

namespace manyworld {

/// What is set here overrides the environment.
struct StartupOptions {
  /// `env://` (MASTER_ADDR and MASTER_PORT), `tcp://HOST:PORT`, or `file://PATH` on a file system
  /// that all ranks share. Each may end in `?rank=R&world_size=N`. Empty means `env://`.
  std::string init_method{};
  /// Unset means RANK and WORLD_SIZE, or else the variables of Open MPI, MPICH or Slurm.
  std::optional<int> rank{};
  std::optional<int> size{};
  std::string name = "default";
  /// For `env://`: in place of MASTER_ADDR, and with a port in place of MASTER_PORT too.
  std::string address{};
};

/// Options for WorldManager::join. It only reads the environment, so call it once per world, or
/// copy the result and change its name. GLOO_SOCKET_IFNAME becomes `network_interface`. Throws
/// Exception with `invalid_argument`, naming the variable or value that is missing or wrong.
MANYWORLD_API WorldOptions options_from_env(const StartupOptions& given = {});

inline WorldOptions options_from_env(std::string_view init_method, std::optional<int> rank = {},
                                     std::optional<int> size = {}) {
  return options_from_env(StartupOptions{std::string(init_method), rank, size});
}

/// This process's rank on its machine, as for choosing a GPU: LOCAL_RANK, or else the variable of
/// Open MPI, MPICH or Slurm. Empty if none is set. Throws Exception if it is not a number.
MANYWORLD_API std::optional<int> local_rank_from_env();

}  // namespace manyworld
