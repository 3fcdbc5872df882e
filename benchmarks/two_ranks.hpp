// Worlds of two ranks on a trial's route, for the cases that use Manyworld's API directly.
#pragma once

#include <cstddef>
#include <manyworld/manyworld.hpp>
#include <string>

#include "case.hpp"

namespace manyworld::bench {

inline constexpr const char* any_local_port = "127.0.0.1:0";

/// For setting up. Timed operations have no timeout: the watchdog ends them if the peer is gone.
inline constexpr WaitOptions setup_limit{.timeout = std::chrono::seconds(60)};

/// Manyworld on `shm` or `tcp`.
bool is_manyworld_link(const Contender& contender);
bool is_manyworld_link_or_baseline(const Contender& contender);
bool is_manyworld_tls(const Contender& contender);

/// The defaults, but for the backend that gives the trial's route.
WorldOptions options_on_route(const Trial& trial);

/// An empty `inbox` means the manager's own.
World join_as(int rank, WorldManager& manager, const Trial& trial, const std::string& name,
              const std::string& address = any_local_port, const Inbox& inbox = {});

/// Waits for the other rank, and throws unless it is reached on the trial's route.
void await_on_route(const World& world, const Trial& trial);

/// Every byte is written, so the kernel's shared zero page backs none of the tensor.
Tensor filled_tensor(std::size_t bytes);

}  // namespace manyworld::bench
