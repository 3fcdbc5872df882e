// The spare buffers that a manager's pools share.
#include "core/spare_buffers.hpp"

#include <gtest/gtest.h>

#include <array>

#include "core/buffer_pool.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

class SharedSpares : public testing::Test {
 protected:
  static constexpr std::size_t unit = BufferPool::smallest;

  static void use(const BufferPool& pool, std::size_t count) {
    std::vector<std::shared_ptr<void>> held(count);
    for (auto& buffer : held) buffer = pool.take(unit);
  }

  std::shared_ptr<MemoryBudget> budget = std::make_shared<MemoryBudget>(4 * unit);
  std::shared_ptr<SpareBuffers> spares = std::make_shared<SpareBuffers>(budget);
  BufferPool one{spares, 3 * unit};
  BufferPool other{spares, 3 * unit};
};

TEST_F(SharedSpares, APoolTakesAnothersSpareOfItsDeviceOnly) {
  const void* const first = one.take(unit).get();
  const auto on_gpu = BufferPool(spares, unit, cuda(0)).take(unit);
  EXPECT_EQ(spares->held_bytes(), unit);
  EXPECT_EQ(other.take(unit).get(), first);
  EXPECT_EQ(one.close(), nullptr);
  EXPECT_NE(other.close(), nullptr);
  EXPECT_EQ(spares->held_bytes(), 0U);
}

TEST_F(SharedSpares, EachPoolKeepsToItsLimitAndAllToTheBudget) {
  auto held = std::array{other.take(unit), other.take(unit)};
  use(one, 5);
  EXPECT_EQ(spares->held_bytes(), 3 * unit);
  held = {};
  EXPECT_EQ(spares->held_bytes(), 4 * unit);
  EXPECT_NE(one.close(), nullptr);
  EXPECT_EQ(spares->held_bytes(), 2 * unit);
}

TEST_F(SharedSpares, MakeWayForWhatSessionsClaim) {
  use(one, 3);
  BudgetClaim claim(*budget);
  claim.settle(2 * unit, 0);
  spares->age(Clock::now());
  EXPECT_EQ(spares->held_bytes(), 2 * unit);
  claim.settle(3 * unit, 0);
  std::shared_ptr<void> larger = other.take(2 * unit);
  EXPECT_EQ(spares->held_bytes(), unit);
  claim.settle(5 * unit, 0);
  larger.reset();
  EXPECT_EQ(spares->held_bytes(), 0U);
}

TEST_F(SharedSpares, ABufferThatCannotBeKeptPushesNoneOut) {
  use(one, 2);
  BufferPool(spares, 100 * unit).take(5 * unit);
  EXPECT_EQ(spares->held_bytes(), 2 * unit);
}

TEST_F(SharedSpares, AllGoBeforeAnAllocationFails) {
  use(one, 2);
  const auto scarce = [&](std::size_t bytes) {
    if (spares->held_bytes() != 0) throw_error(Errc::resource_exhausted, "no memory");
    return BufferPool::map(bytes);
  };
  EXPECT_NE(BufferPool(spares, 0, cuda(0)).take(unit, scarce), nullptr);
}

TEST_F(SharedSpares, AskToBeAgedOnlyWhileThereAreAny) {
  int alarms = 0;
  spares->set_alarm([&](TimePoint /*due*/) { ++alarms; });
  spares->age(Clock::now());
  EXPECT_EQ(alarms, 0);
  const TimePoint before = Clock::now();
  use(one, 2);
  EXPECT_EQ(alarms, 1);
  spares->age(before);
  EXPECT_EQ(alarms, 2);
  spares->age(Clock::now() + SpareBuffers::keep_for);
  EXPECT_EQ(alarms, 2);
  EXPECT_EQ(spares->held_bytes(), 0U);
}

}  // namespace
}  // namespace manyworld::detail
