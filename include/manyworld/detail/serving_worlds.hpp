// How serving names its worlds, for the tools that show them. It is no part of the API.
#pragma once

#include <optional>
#include <string_view>

namespace manyworld::detail {

/// `replica/<name>/<random number>` joins a leader, at rank 0, to a replica.
inline constexpr std::string_view replica_world_prefix = "replica/";
/// `link/<number>/<number>` joins replicas of neighbouring stages.
inline constexpr std::string_view link_world_prefix = "link/";

/// The replica's name, which may itself have slashes. Nothing if `world` is not a replica's.
constexpr std::optional<std::string_view> replica_named_by(std::string_view world) {
  if (!world.starts_with(replica_world_prefix)) return {};
  world.remove_prefix(replica_world_prefix.size());
  const std::size_t slash = world.rfind('/');
  if (slash == std::string_view::npos || slash != world.find_last_not_of("0123456789")) {
    return {};
  }
  return world.substr(0, slash);
}

constexpr bool is_link_world(std::string_view world) {
  return world.starts_with(link_world_prefix) &&
         world.find_first_not_of("0123456789/", link_world_prefix.size()) == std::string_view::npos;
}

}  // namespace manyworld::detail
