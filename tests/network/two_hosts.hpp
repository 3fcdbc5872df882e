// TwoHosts: a fixture with a manager on each host of a slow link.
#pragma once

#include <array>
#include <mutex>
#include <optional>

#include "chaos/slow_link.hpp"
#include "support/fixture.hpp"

namespace manyworld::test {

/// It skips the test without root.
class TwoHosts : public ::testing::Test {
 protected:
  static constexpr const char* token = "a secret";

  void SetUp() override;
  /// Prints the losses if the test has failed.
  void TearDown() override;

  /// Makes the link and the managers. It comes before the calls below.
  void connect(const tools::LinkShape& shape);
  tools::SlowLink& link() { return link_.value(); }
  WorldManager& manager(int host) { return managers_.at(host).value(); }

  /// A world of two that host 0 hosts, with a watchdog that will not fire.
  static WorldOptions options(std::string name = "test");
  /// Rank N is on host N.
  World join(WorldOptions options, int rank);
  /// Ranks 0 and 1, once their link is up and encrypted.
  std::pair<World, World> form_pair(const WorldOptions& options);

  /// Closes both managers at once. To drop a huge transfer that still runs would take a copy of it.
  void cut_off();

  /// The errors of both managers' `peer_lost` events, a line for each.
  [[nodiscard]] std::string losses() const;

 private:
  mutable std::mutex mutex_;
  std::string losses_;
  std::optional<tools::SlowLink> link_;
  std::array<std::optional<WorldManager>, 2> managers_;
};

}  // namespace manyworld::test
