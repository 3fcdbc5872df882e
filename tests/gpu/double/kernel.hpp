// The NCCL kernel: what one group of sends and receives does when its turn in the stream comes.
#pragma once

#include <cstddef>
#include <vector>

#include "fabric.hpp"
#include "memory.hpp"

namespace gpu_double {

struct Transfer {
  bool sending = false;
  int peer = 0;
  Region buffer{};
  std::size_t size = 0;
};

/// Runs in rounds. The n-th send to and the n-th receive from each peer make round n: they advance
/// together, and all end before the next round begins. Returns early, with no error, if aborted.
void run_kernel(const Fabric& fabric, const std::vector<Transfer>& transfers);

/// Whether each send to this rank itself has a receive of its size, and each receive a send.
bool self_transfers_match(int rank, const std::vector<Transfer>& transfers);

}  // namespace gpu_double
