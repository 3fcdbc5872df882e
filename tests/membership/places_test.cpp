// The count of free descriptors, and the places that are kept for members.
#include "worlds/membership/places.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <vector>

#include "core/process.hpp"

namespace manyworld::detail {
namespace {

Fd open_from(std::size_t number) {
  return Fd::open([&] { return fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, static_cast<int>(number)); });
}

TEST(FreeDescriptors, AreCountedWithAndWithoutProcWhateverTheirNumbers) {
  const std::size_t limit = std::min<std::size_t>(descriptor_limit(), 1000);
  const std::size_t before = poll_free_descriptors(limit, limit);
  const std::size_t before_by_proc = count_free_descriptors(limit, limit);
  const std::array taken{open_from(0), open_from(limit / 2), open_from(limit - 1)};
  EXPECT_EQ(poll_free_descriptors(limit, limit), before - taken.size());
  EXPECT_EQ(count_free_descriptors(limit, limit), before_by_proc - taken.size());
  EXPECT_GE(poll_free_descriptors(limit, 10), 10U);
}

TEST(Places, AKeptPlaceAndAClaimAreNotForNewcomersAndABriefPlaceRunsOut) {
  Places places{DescriptorBudget(descriptor_limit() - 400)};
  const TimePoint now = Clock::now();
  const auto room_at = [&](TimePoint when) {
    std::size_t room = 0;
    while (places.has_room_for_newcomer(room + 1, when)) ++room;
    return room;
  };
  const std::size_t room = room_at(now);
  ASSERT_GT(room, 4U);
  places.keep({"joined", 1});
  places.keep_briefly({"accepted", 1}, now);
  places.keep_briefly({"accepted", 1}, now);
  const DescriptorClaim claim(2);
  EXPECT_EQ(room_at(now), room - 4);
  EXPECT_TRUE(places.is_kept({"accepted", 1}, now));
  EXPECT_FALSE(places.is_kept({"accepted", 2}, now));

  const TimePoint then = now + Places::grace;
  EXPECT_FALSE(places.is_kept({"accepted", 1}, then));
  EXPECT_TRUE(places.is_kept({"joined", 1}, then));
  places.release({"joined", 1});
  EXPECT_EQ(room_at(then), room - 2);
}

}  // namespace
}  // namespace manyworld::detail
