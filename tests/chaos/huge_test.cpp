// Messages whose sizes do not fit in 31 or 32 bits.
#include "support/fixture.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

using HugeMessages = WorldTest;

// Faulting the memory in takes most of the time, so all routes share it.
TEST_F(HugeMessages, ArriveIntactWithNoFalseFreezeAndPauseNoOtherWorld) {
  if (sanitized) GTEST_SKIP() << "a sanitizer's shadow memory would not fit";
  if (available_bytes() < 10 * gib) GTEST_SKIP() << "it needs 10 GiB of free memory";
  const Tensor source = mapped(4 * gib + 1);
  const Tensor destination = mapped(4 * gib + 1);
  int number = 0;

  for (const RouteCase& each : every_route()) {
    WorldOptions shared = options_on(each);
    shared.timeout = short_timeout;
    const auto [host, member] = form_pair(shared);
    const WorldOptions beside = options_on(each, 2, "beside");
    const World host_beside = owner(host).join(beside, 0);
    const World member_beside = owner(member).join(beside, 1);
    talk(host_beside, member_beside);

    for (const std::int64_t bytes : {(std::int64_t{1} << 31) + 1, (std::int64_t{1} << 32) + 1}) {
      SCOPED_TRACE(each.name + ", " + std::to_string(bytes) + " bytes");
      const Tensor sent = source.view({bytes});
      const Tensor buffer = destination.view({bytes});
      write_pattern(sent.bytes(), ++number);
      Work<Message> receive = host.recv_into(buffer, 1);
      Work<void> send = member.send(sent, 0);
      talk(host_beside, member_beside);
      EXPECT_FALSE(receive.done());

      ASSERT_TRUE(receive.wait_for(4 * patience));
      EXPECT_EQ(number_in(receive), number);
      finish(send);
    }
    EXPECT_EQ(status_of(host, 1).counters.bytes.at(each.payload).received, 6 * gib + 2);
    EXPECT_EQ(status_of(host, 1).counters.losses, 0U);
  }
}

}  // namespace
}  // namespace manyworld::test
