// The fixtures and assertions that the suites share.
#pragma once

#include <gtest/gtest.h>

#include <list>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "chaos/translated_ports.hpp"
#include "support/payloads.hpp"
#include "support/routes.hpp"
#include "support/sockets.hpp"
#include "support/test_manager.hpp"
#include "support/wait.hpp"

namespace manyworld {

// For GoogleTest's failure messages.
std::ostream& operator<<(std::ostream& out, Errc code);
std::ostream& operator<<(std::ostream& out, EventKind kind);
std::ostream& operator<<(std::ostream& out, Route route);

}  // namespace manyworld

namespace manyworld::test {

std::ostream& operator<<(std::ostream& out, const RouteCase& route);

/// Owns the managers and ports of one test. They outlive the test's own variables.
class WorldTest : public ::testing::Test {
 protected:
  /// Options on a port of their own, with a watchdog that will not fire.
  WorldOptions options_on(const RouteCase& route, int size = 2, std::string name = "test");
  /// The same on the fixture's route.
  WorldOptions options(int size = 2, std::string name = "test");
  [[nodiscard]] virtual RouteCase route() const;

  const Port& reserve_port();
  /// A new manager, which stands for a process.
  TestManager& start();
  /// Joins from a new manager.
  World join(const WorldOptions& options, int rank);
  /// The TestManager that joined `world`.
  TestManager& owner(const World& world);

  /// Joins every rank from a manager of its own, and waits until all are ready.
  std::vector<World> form(const WorldOptions& options, Where where = Where::here());
  /// The same for a world of two: ranks 0 and 1.
  std::pair<World, World> form_pair(const WorldOptions& options, Where where = Where::here());
  /// The same, with rank 0 in `host`.
  std::pair<World, World> form_pair(TestManager& host, const WorldOptions& options,
                                    Where where = Where::here());

  [[nodiscard]] const std::list<TestManager>& managers() const { return managers_; }

 private:
  std::list<Port> ports_;
  std::list<TestManager> managers_;
};

/// A test that runs on each route, and ends by proving from the counters that no other was used.
class RouteTest : public WorldTest, public ::testing::WithParamInterface<RouteCase> {
 protected:
  [[nodiscard]] RouteCase route() const override { return GetParam(); }
  /// Options under which small sends end without a receive, on any route. A GPU channel
  /// carries nothing unasked, so on its route the test's payloads are on the CPU from here on.
  WorldOptions inline_options(int size = 2, std::string name = "test");
  void SetUp() override;
  void TearDown() override;

 private:
  bool link_carries_payloads_ = false;
  std::optional<tools::TranslatedPorts> translated_ports_;
};

/// What `world.status()` says about `rank`.
PeerStatus status_of(const World& world, int rank);

/// Waits until `world` has a session with `rank`, other than `old`.
Peer await_peer(const World& world, int rank, const Peer& old = {}, Where where = Where::here());
/// Waits until the session has ended, without being handed the loss by an operation.
void await_end(const Peer& peer, Where where = Where::here());
/// Waits until `count` messages or offers from `rank` are queued.
void await_queued(const World& world, int rank, std::size_t count, Where where = Where::here());
/// Waits until the reason why `world` is not ready contains `text`.
void await_reason(const World& world, std::string_view text, Where where = Where::here());
/// Waits until `world` has closed, and returns why.
Error await_closed(const World& world, Where where = Where::here());

/// Sends a small and a large message each way, and fails the test unless all arrive whole.
void talk(const World& one, const World& other, Where where = Where::here());

/// Whether `text` contains `part`.
::testing::AssertionResult contains(std::string_view text, std::string_view part);
/// Whether `error` has this code.
::testing::AssertionResult is(const Error& error, Errc code);
/// Whether it also names this world and this rank, and gives a cause.
::testing::AssertionResult is(const Error& error, Errc code, const World& world, int rank);

}  // namespace manyworld::test
