// The routes that the parameterised suites run on.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "manyworld/options.hpp"

namespace manyworld::test {

inline const std::size_t default_inline_limit = WorldOptions{}.inline_limit;

/// The options that select a route, and where the bytes must then go.
struct RouteCase {
  std::string name;
  Backend backend = Backend::automatic;
  std::size_t inline_limit = 0;
  /// What must carry headers, and payloads up to `inline_limit`.
  Route link = Route::shm;
  /// What must carry larger payloads.
  Route payload = Route::shm;
  /// Whether the payloads are on a GPU, and what `status()` must then name as their channel.
  bool on_gpu = false;
  std::optional<Route> gpu_route{};
  /// Whether the link must be encrypted, which RouteTest brings about.
  bool encrypted = false;
};

/// Every link and channel in this build, each set up to carry all payloads. The first is `auto`.
std::vector<RouteCase> every_route();

/// TLS on TCP. It is not in `every_route`, since it needs all members in the test's own process.
RouteCase encrypted_route();

/// The ways between two GPUs; none in a build without GPU support.
std::vector<RouteCase> gpu_routes();

/// Each route twice: with every payload offered, and with small ones sent with their header.
std::vector<RouteCase> every_route_offered_and_inline();

}  // namespace manyworld::test
