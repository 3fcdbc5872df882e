// The slabs that pinned memory is cut from.
#include "gpu/slabs.hpp"

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

/// Its slabs lie side by side, at addresses that nobody touches.
class SlabsInARow : public testing::Test {
 protected:
  static constexpr std::uintptr_t first_address = 1U << 30U;
  static constexpr std::size_t slab = Slabs::smallest_slab;

  std::size_t made_bytes = 0;
  std::size_t limit_bytes = SIZE_MAX;
  Slabs slabs{[this](std::size_t bytes) {
    if (made_bytes + bytes > limit_bytes) throw_error(Errc::resource_exhausted, "no memory");
    auto* start = reinterpret_cast<void*>(first_address + made_bytes);
    made_bytes += bytes;
    return std::shared_ptr<void>(start, [](void*) {});
  }};
};

TEST_F(SlabsInARow, NoBufferSpansTwoSlabs) {
  const std::vector<void*> taken{slabs.take(slab), slabs.take(slab), slabs.take(slab)};
  EXPECT_EQ(slabs.remove_unused(), nullptr);
  for (const std::size_t i : {0, 2, 1}) slabs.give_back(taken[i], slab);
  EXPECT_GT(slabs.take(2 * slab), taken[2]);
  for (void* start : taken) EXPECT_EQ(slabs.remove_unused().get(), start);
  EXPECT_EQ(slabs.remove_unused(), nullptr);
}

TEST_F(SlabsInARow, GrowingBuffersKeepASmallMultipleOfTheLargest) {
  for (std::size_t bytes = slab / 2; bytes <= 100 * slab; bytes += slab / 2) {
    slabs.give_back(slabs.take(bytes), bytes);
  }
  EXPECT_LT(made_bytes, 256 * slab);
}

TEST_F(SlabsInARow, ASlabIsNotRoundedUpWhenMemoryIsShort) {
  limit_bytes = 3 * slab;
  EXPECT_NE(slabs.take(3 * slab), nullptr);
  EXPECT_THROW((void)slabs.take(1), Exception);
}

TEST_F(SlabsInARow, BuffersNeverOverlapAndTheirGapsJoinAgain) {
  std::mt19937 random(1);
  std::map<std::uintptr_t, std::size_t> held;
  const auto give_one_back = [&] {
    const auto chosen = std::next(held.begin(), static_cast<long>(random() % held.size()));
    slabs.give_back(reinterpret_cast<void*>(chosen->first), chosen->second);
    held.erase(chosen);
  };
  for (int step = 0; step < 5000; ++step) {
    if (held.size() == 16) give_one_back();
    const std::size_t bytes = 1 + random() % (slab / 2);
    const auto start = reinterpret_cast<std::uintptr_t>(slabs.take(bytes));
    ASSERT_EQ(start % Slabs::alignment, 0U);
    for (const auto& [other, size] : held) {
      ASSERT_TRUE(start + bytes <= other || other + size <= start);
    }
    held.emplace(start, bytes);
  }
  EXPECT_LE(made_bytes, 16 * slab);
  while (!held.empty()) give_one_back();
  std::size_t removed = 0;
  while (slabs.remove_unused()) ++removed;
  EXPECT_EQ(removed, made_bytes / slab);
}

}  // namespace
}  // namespace manyworld::detail
