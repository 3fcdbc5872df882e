// The fixture of the tests that kill and freeze real processes.
#pragma once

#include "support/driven_process.hpp"
#include "support/fixture.hpp"

namespace manyworld::test {

/// Runs on every route.
class Chaos : public RouteTest {
 protected:
  /// Options whose watchdog fires soon after a freeze.
  WorldOptions short_timeout_options(int size = 2, std::string name = "test");
};

/// Starts a process as `rank`, and waits until it is ready and `world` has a session with it.
DrivenProcess start_process(const WorldOptions& options, int rank, const World& world,
                            Where where = Where::here());

/// Sends a small and a large message each way, and fails the test unless all arrive whole.
void talk(const World& world, DrivenProcess& process, int process_rank,
          Where where = Where::here());

}  // namespace manyworld::test
