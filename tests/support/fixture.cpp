// Implements the shared fixtures and assertions.
#include "support/fixture.hpp"

#include <algorithm>

#include "support/gpus.hpp"

namespace manyworld {

std::ostream& operator<<(std::ostream& out, Errc code) { return out << to_string(code); }
std::ostream& operator<<(std::ostream& out, EventKind kind) { return out << to_string(kind); }
std::ostream& operator<<(std::ostream& out, Route route) { return out << to_string(route); }

}  // namespace manyworld

namespace manyworld::test {
namespace {

/// Skips the test, from however deep inside it, unless a world of this size fits the GPUs.
void require_gpus_for(const RouteCase& route, int size) {
  // Every session of a world in one process has staging memory at both ends.
  constexpr int max_ranks = 8;
  const int gpus = load_gpus_for_local_ranks();
  const bool one_each = route.backend == Backend::nccl && gpus > 1;
  if (size <= (one_each ? std::min(gpus, max_ranks) : max_ranks)) return;
  [&] { GTEST_SKIP() << size << " ranks are too many for " << gpus << " GPUs"; }();
  throw ::testing::AssertionException({::testing::TestPartResult::kSkip, __FILE__, __LINE__, ""});
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const RouteCase& route) { return out << route.name; }

WorldOptions WorldTest::options_on(const RouteCase& route, int size, std::string name) {
  if (route.on_gpu) require_gpus_for(route, size);
  return {.name = std::move(name),
          .size = size,
          .address = reserve_port().address(),
          .backend = route.backend,
          .timeout = long_timeout,
          .inline_limit = route.inline_limit,
          .device = route.on_gpu ? std::optional(cuda(0)) : std::nullopt};
}

WorldOptions WorldTest::options(int size, std::string name) {
  return options_on(route(), size, std::move(name));
}

RouteCase WorldTest::route() const { return every_route().front(); }

const Port& WorldTest::reserve_port() { return ports_.emplace_back(); }

TestManager& WorldTest::start() { return managers_.emplace_back(); }

World WorldTest::join(const WorldOptions& options, int rank) { return start().join(options, rank); }

TestManager& WorldTest::owner(const World& world) {
  for (TestManager& manager : managers_) {
    if (std::ranges::count(manager.worlds(), world) > 0) return manager;
  }
  give_up("no manager joined this world");
}

std::vector<World> WorldTest::form(const WorldOptions& options, Where where) {
  std::vector<World> ranks;
  ranks.reserve(static_cast<std::size_t>(options.size));
  for (int rank = 0; rank < options.size; ++rank) ranks.push_back(join(options, rank));
  for (const World& world : ranks) finish(world.wait_ready(), where);
  return ranks;
}

std::pair<World, World> WorldTest::form_pair(const WorldOptions& options, Where where) {
  return form_pair(start(), options, where);
}

std::pair<World, World> WorldTest::form_pair(TestManager& host, const WorldOptions& options,
                                             Where where) {
  const World first = host.join(options, 0);
  const World second = join(options, 1);
  finish(first.wait_ready(), where);
  finish(second.wait_ready(), where);
  return {first, second};
}

WorldOptions RouteTest::inline_options(int size, std::string name) {
  link_carries_payloads_ = true;
  if (GetParam().gpu_route) put_payloads_on({});
  WorldOptions result = options(size, std::move(name));
  result.inline_limit = default_inline_limit;
  return result;
}

void RouteTest::SetUp() {
  if (GetParam().encrypted) translated_ports_.emplace();
  if (!GetParam().on_gpu) return;
  load_gpus_for_local_ranks();
  put_payloads_on(cuda(0));
}

void RouteTest::TearDown() {
  put_payloads_on({});
  const RouteCase& expected = GetParam();
  const bool link_allowed = link_carries_payloads_ || expected.inline_limit > 0;
  for (const TestManager& manager : managers()) {
    for (const World& world : manager.worlds()) {
      for (const PeerStatus& peer : world.status().peers) {
        EXPECT_TRUE(!expected.encrypted || peer.incarnation == 0 || peer.link_encrypted);
        for (const auto& [used, bytes] : peer.counters.bytes) {
          EXPECT_TRUE(used == expected.payload || (link_allowed && used == expected.link))
              << bytes.sent + bytes.received << " bytes went by " << used << ": "
              << peer.route_reason;
        }
      }
    }
  }
}

PeerStatus status_of(const World& world, int rank) {
  for (const PeerStatus& peer : world.status().peers) {
    if (peer.rank == rank) return peer;
  }
  give_up("status() does not list rank " + std::to_string(rank));
}

Peer await_peer(const World& world, int rank, const Peer& old, Where where) {
  Peer peer;
  until(
      [&] {
        peer = world.peer(rank);
        return peer && peer != old;
      },
      where);
  return peer;
}

void await_end(const Peer& peer, Where where) {
  if (!peer) give_up("there was no session", where);
  until([&] { return !peer.connected(); }, where);
}

void await_queued(const World& world, int rank, std::size_t count, Where where) {
  until([&] { return status_of(world, rank).queued_messages == count; }, where);
}

void await_reason(const World& world, std::string_view text, Where where) {
  until([&] { return world.status().reason.find(text) != std::string::npos; }, where);
}

Error await_closed(const World& world, Where where) {
  std::optional<Error> closed;
  until([&] { return (closed = world.status().closed).has_value(); }, where);
  return closed.value_or(Error{});
}

void talk(const World& one, const World& other, Where where) {
  constexpr Tag tag = 0x7a1c;  // No test uses it, so whatever else is queued stays there.
  for (const std::size_t bytes : {small, large}) {
    Work<void> there = one.send(numbered(1, bytes), other.rank(), {.tag = tag});
    Work<void> back = other.send(numbered(2, bytes), one.rank(), {.tag = tag});
    if (number_in(other.recv(one.rank(), {.tag = tag}), where) != 1 ||
        number_in(one.recv(other.rank(), {.tag = tag}), where) != 2) {
      give_up("the wrong message arrived", where);
    }
    finish(there, where);
    finish(back, where);
  }
}

::testing::AssertionResult contains(std::string_view text, std::string_view part) {
  return ::testing::AssertionResult(text.find(part) != std::string_view::npos)
         << "looked for \"" << part << "\" in \"" << text << '"';
}

::testing::AssertionResult is(const Error& error, Errc code) {
  return ::testing::AssertionResult(error.code == code)
         << "the error is " << error.code << " about rank " << error.rank << ": "
         << error.message();
}

::testing::AssertionResult is(const Error& error, Errc code, const World& world, int rank) {
  const bool named = error.world == world.name() && error.rank == rank && !error.cause.empty();
  return ::testing::AssertionResult(named && error.code == code) << is(error, code).message();
}

}  // namespace manyworld::test
