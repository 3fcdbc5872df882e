// The fixture of the tests that kill and freeze real processes.
#pragma once

#include "chaos/puppet.hpp"
#include "support/fixture.hpp"

namespace manyworld::test {

/// Runs on every route.
class Chaos : public RouteTest {
 protected:
  /// Options whose watchdog fires soon after a freeze.
  WorldOptions watched_options(int size = 2, std::string name = "test");
};

/// Starts a puppet as `rank`, and waits until it is ready and `world` has a session with it.
Puppet start_puppet(const WorldOptions& options, int rank, const World& world,
                    Where where = Where::here());

}  // namespace manyworld::test
