// Refuses options that are out of range, and those that would have no effect.
#include "options.hpp"

#include "trailer.hpp"

namespace manyworld::serving {
namespace {

constexpr std::size_t max_replica_name_bytes = 200;

void require(bool condition, const std::string& rule) {
  if (!condition) throw Exception({.code = Errc::invalid_argument, .cause = rule});
}

void check_world(const WorldOptions& world, const std::string& owner) {
  const auto require_unset = [&](bool unset, const char* option, const char* reason) {
    require(unset, owner + " does not take the world option " + option + ": " + reason);
  };
  require_unset(world.name.empty(), "name", "use a replica's own option `name`");
  require_unset(world.rank == 0, "rank", "it makes its own worlds");
  require_unset(world.size == 0, "size", "it makes its own worlds");
  require_unset(world.address.empty(), "address", "use its own option `address`");
  require_unset(world.lookup.empty(), "lookup", "replicas find the pool by `address`");
  require_unset(!world.inbox, "inbox", "it reads its own");
  require_unset(world.network_interface.empty() || world.backend == Backend::gloo,
                "network_interface", "it affects only the backend gloo; use listen_address");

  // A world that refused a trailer would end its session.
  constexpr std::size_t least = 2 * max_cause_bytes;
  require(world.max_metadata_bytes >= least,
          "serving needs a max_metadata_bytes of at least " + std::to_string(least) +
              ", since it appends its own fields to the metadata");
}

}  // namespace

PoolOptions checked(PoolOptions options) {
  require(options.stages >= 1 && options.stages <= 64, "stages must be from 1 to 64");
  require(options.max_in_flight >= 1 && options.max_in_flight <= 1024,
          "max_in_flight must be from 1 to 1024");
  require(options.max_queued >= 1, "max_queued must be at least 1");
  require(options.max_attempts >= 1, "max_attempts must be at least 1");
  require(options.handler_timeout >= std::chrono::milliseconds(1),
          "handler_timeout must be at least 1 ms");
  check_world(options.world, "a pool");
  require(options.world.advertise_address.empty(),
          "a pool does not take the world option advertise_address: give each replica the address "
          "to dial");
  return options;
}

ReplicaOptions checked(ReplicaOptions options) {
  require(options.stage >= 0, "stage must not be negative");
  require(options.name.size() <= max_replica_name_bytes,
          "a replica's name has at most " + std::to_string(max_replica_name_bytes) + " bytes");
  check_world(options.world, "a replica");
  return options;
}

}  // namespace manyworld::serving
