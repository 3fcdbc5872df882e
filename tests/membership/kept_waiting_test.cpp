// A member whose host does not come.
#include "support/fixture.hpp"

namespace manyworld::test {
namespace {

using KeptWaiting = WorldTest;

TEST_F(KeptWaiting, AMemberWarnsOnceWithTheAddressAndStillJoinsLater) {
  const WorldOptions shared = options();
  TestManager& member = start();
  const auto joined_at = std::chrono::steady_clock::now();
  const World world = member.join(shared, 1);
  until([&] { return member.warnings() != 0; });
  EXPECT_GE(std::chrono::steady_clock::now() - joined_at, 10s);

  start().join(shared, 0);
  finish(world.wait_ready());
  EXPECT_EQ(member.warnings("still waiting for rank 0 after "), 1U);
  EXPECT_EQ(member.warnings("last dial to " + shared.address), 1U);
}

}  // namespace
}  // namespace manyworld::test
