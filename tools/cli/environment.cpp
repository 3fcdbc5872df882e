// Lists a rank's variables.
#include "cli/environment.hpp"

#include <cstdlib>

namespace manyworld::cli {

std::map<std::string, std::string> environment_of(const RunOptions& options, int port,
                                                  int local_rank, int restarts) {
  const std::string rank = std::to_string(options.global_rank(local_rank));
  const std::string size = std::to_string(options.nodes * options.ranks);
  std::map<std::string, std::string> variables{
      {"RANK", rank},
      {"WORLD_SIZE", size},
      {"LOCAL_RANK", std::to_string(local_rank)},
      {"LOCAL_WORLD_SIZE", std::to_string(options.ranks)},
      {"GROUP_RANK", std::to_string(options.node_rank)},
      {"GROUP_WORLD_SIZE", std::to_string(options.nodes)},
      {"ROLE_NAME", "default"},
      {"ROLE_RANK", rank},
      {"ROLE_WORLD_SIZE", size},
      {"MASTER_ADDR", options.master_addr},
      {"MASTER_PORT", std::to_string(port)},
      {"TORCHELASTIC_RUN_ID", options.job},
      {"TORCHELASTIC_USE_AGENT_STORE", "False"},
      // These count restarts of the whole group. Programs put them into their rendezvous keys, so a
      // restarted rank must have the same values as the survivors.
      {"TORCHELASTIC_RESTART_COUNT", "0"},
      {"TORCHELASTIC_MAX_RESTARTS", "0"},
      {"MANYWORLD_RESTART_COUNT", std::to_string(restarts)}};
  // An inherited one would override --job-id. It is not set otherwise, since it would also override
  // the id of a launcher that a rank starts.
  if (std::getenv("MANYWORLD_JOB") != nullptr) variables["MANYWORLD_JOB"] = options.job;
  // As under torchrun: output comes as it is printed, a failure in torch's own NCCL ends its rank,
  // and the ranks do not each take every core.
  if (std::getenv("PYTHONUNBUFFERED") == nullptr) variables["PYTHONUNBUFFERED"] = "1";
  if (std::getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING") == nullptr) {
    variables["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1";
  }
  if (std::getenv("OMP_NUM_THREADS") == nullptr && options.ranks > 1) {
    variables["OMP_NUM_THREADS"] = "1";
  }
  return variables;
}

}  // namespace manyworld::cli
