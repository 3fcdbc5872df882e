// Worlds of two ranks on a trial's route, for the cases that use Manyworld's API directly.
#include "two_ranks.hpp"

#include <algorithm>
#include <stdexcept>

namespace manyworld::bench {

bool is_manyworld_link(const Contender& contender) {
  return contender.system == "manyworld" && (contender.route == "shm" || contender.route == "tcp");
}

bool is_manyworld_link_or_baseline(const Contender& contender) {
  return is_manyworld_link(contender) || contender.baseline;
}

bool is_manyworld_tls(const Contender& contender) {
  return contender.system == "manyworld" && contender.route == "tls";
}

WorldOptions options_on_route(const Trial& trial) {
  const bool on_socket = trial.contender.route == "tcp" || trial.contender.route == "tls";
  return {.backend = on_socket ? Backend::tcp : Backend::automatic};
}

World join_as(int rank, WorldManager& manager, const Trial& trial, const std::string& name,
              const std::string& address, const Inbox& inbox) {
  WorldOptions options = options_on_route(trial);
  options.name = name;
  options.rank = rank;
  options.size = 2;
  options.address = address;
  options.inbox = inbox;
  return manager.join(options);
}

void await_on_route(const World& world, const Trial& trial) {
  world.wait_ready(setup_limit).wait().value();
  const PeerStatus peer = world.status().peers.at(0);
  const std::string claimed = trial.contender.route == link_route ? "tls" : trial.contender.route;
  if ((peer.route_encrypted ? "tls" : to_string(peer.route)) != claimed) {
    throw std::runtime_error("another route was taken: " + peer.route_reason);
  }
}

Tensor filled_tensor(std::size_t bytes) {
  Tensor tensor = Tensor::empty({static_cast<std::int64_t>(bytes)}, uint8);
  std::ranges::fill(tensor.bytes(), std::byte{1});
  return tensor;
}

}  // namespace manyworld::bench
