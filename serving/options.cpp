// Refuses options that are out of range, and those that would have no effect.
#include "options.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "dispatch/totals.hpp"
#include "trailer.hpp"

namespace manyworld::serving {
namespace {

constexpr std::size_t max_name_bytes = 200;
constexpr std::size_t max_count = 4096;

Error invalid(std::string rule) {
  return {.code = Errc::invalid_argument, .cause = std::move(rule)};
}

void require(bool condition, const std::string& rule) {
  if (!condition) throw Exception(invalid(rule));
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
  require_unset(world.job.empty(), "job", "replicas come from any launch; use a token");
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
  require(options.idle_timeout >= std::chrono::milliseconds(1),
          "idle_timeout must be at least 1 ms");
  require(options.max_generations >= 1, "max_generations must be at least 1");
  check_world(options.world, "a pool");
  require(options.world.advertise_address.empty(),
          "a pool does not take the world option advertise_address: give each replica the address "
          "to dial");
  return options;
}

ReplicaOptions checked(ReplicaOptions options) {
  require(options.stage >= 0, "stage must not be negative");
  for (const auto& [what, text] :
       {std::pair{"name", &options.name}, std::pair{"model", &options.model},
        std::pair{"version", &options.version}}) {
    require(text->size() <= max_name_bytes, std::string("a replica's ") + what + " has at most " +
                                                std::to_string(max_name_bytes) + " bytes");
  }
  require(options.model != Totals::unknown_model,
          "the metrics keep that model name for themselves");
  require(options.max_conversations >= 1, "max_conversations must be at least 1");
  std::set<std::string> addresses{options.address};
  for (const std::string& address : options.more_addresses) {
    require(addresses.insert(address).second, "the address " + address + " is given twice");
  }
  check_world(options.world, "a replica");
  if (options.name.empty()) {
    std::array<char, 65> host{};
    gethostname(host.data(), host.size() - 1);
    options.name = std::string(host.data()) + ":" + std::to_string(getpid());
  }
  return options;
}

Result<void> check_count(std::size_t value, const char* option) {
  if (value >= 1 && value <= max_count) return {};
  return invalid(std::string(option) + " must be from 1 to " + std::to_string(max_count));
}

Result<void> check_model(const std::string& model) {
  if (model.size() <= max_name_bytes) return {};
  return invalid("a model's name has at most " + std::to_string(max_name_bytes) + " bytes");
}

Result<void> check_params(const std::string& params) {
  if (params.empty() || nlohmann::json::accept(params)) return {};
  return invalid("params is not JSON");
}

Result<void> check_names(const Message& message) {
  const std::vector<std::string>& names = message.names;
  if (!names.empty() && names.size() != message.tensors.size()) {
    return invalid("the message has " + std::to_string(names.size()) + " names for " +
                   std::to_string(message.tensors.size()) + " tensors");
  }
  if (names.size() < 2) return {};
  std::vector<std::string_view> sorted(names.begin(), names.end());
  std::ranges::sort(sorted);
  const auto twice = std::ranges::adjacent_find(sorted);
  if (twice == sorted.end()) return {};
  return invalid("two tensors have the name \"" + std::string(*twice) + '"');
}

}  // namespace manyworld::serving
