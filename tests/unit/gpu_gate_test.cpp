// GpuGate: what it keeps apart, and that nobody starves at it.
#include "gpu/gpu_gate.hpp"

#include <gtest/gtest.h>

#include <future>
#include <thread>

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;
using GateHold = GpuGate::Hold;

std::future<GateHold> ask_gate(GpuGate& gate, GateHold (GpuGate::*call)()) {
  return std::async(std::launch::async, call, &gate);
}

bool given_within(const std::future<GateHold>& hold, Duration time) {
  return hold.wait_for(time) == std::future_status::ready;
}

/// Asks until the gate gives, or refuses, a launch.
bool comes_to_answer(GpuGate& gate, bool given) {
  for (const TimePoint end = Clock::now() + 60s; Clock::now() < end;) {
    if ((gate.try_launch() != nullptr) == given) return true;
    std::this_thread::sleep_for(100us);
  }
  return false;
}

TEST(GpuGate, AFreeAndALaunchExcludeEachOther) {
  GpuGate gate;
  GateHold launch = gate.try_launch();
  std::future<GateHold> asked = ask_gate(gate, &GpuGate::free);
  EXPECT_FALSE(given_within(asked, 20ms));
  launch.reset();
  GateHold freeing = asked.get();
  EXPECT_FALSE(gate.try_launch());
  EXPECT_TRUE(gate.try_connect() && gate.fence());
  freeing.reset();
  EXPECT_TRUE(gate.try_launch());
}

TEST(GpuGate, AFreeGetsInBetweenLaunchesThatAlwaysOverlap) {
  GpuGate gate;
  GateHold launch = gate.try_launch();
  std::future<GateHold> asked = ask_gate(gate, &GpuGate::free);
  for (const TimePoint end = Clock::now() + 60s; Clock::now() < end;) {
    if (given_within(asked, 100us)) break;
    launch = gate.try_launch();
  }
  EXPECT_FALSE(launch);
}

TEST(GpuGate, LaunchesGoOnWhileAFreeWaitsForOneThatNeverEnds) {
  GpuGate gate;
  GateHold stuck = gate.try_launch();
  std::future<GateHold> asked = ask_gate(gate, &GpuGate::free);
  EXPECT_TRUE(comes_to_answer(gate, false));
  EXPECT_TRUE(comes_to_answer(gate, true));
  stuck.reset();
  EXPECT_TRUE(asked.get());
}

TEST(GpuGate, AFreeDoesNotJoinOneThatHoldsUpALaunch) {
  GpuGate gate;
  GateHold first = gate.free();
  EXPECT_FALSE(gate.try_launch());
  std::future<GateHold> second = ask_gate(gate, &GpuGate::free);
  EXPECT_FALSE(given_within(second, 20ms));
  first.reset();
  EXPECT_TRUE(second.get());
}

TEST(GpuGate, PausesOverlapAndHoldBackAllButLaunches) {
  GpuGate gate;
  GateHold first = gate.pause(never);
  GateHold second = gate.pause(never);
  std::future<GateHold> freeing = ask_gate(gate, &GpuGate::free);
  std::future<GateHold> fencing = ask_gate(gate, &GpuGate::fence);
  first.reset();
  EXPECT_FALSE(given_within(freeing, 20ms) || given_within(fencing, 0ms));
  EXPECT_FALSE(gate.try_connect());
  EXPECT_TRUE(gate.try_launch());
  second.reset();
  EXPECT_TRUE(freeing.get() && fencing.get());
}

TEST(GpuGate, APauseThatTimesOutLeavesNothingBehind) {
  GpuGate gate;
  for (const auto call : {&GpuGate::try_connect, &GpuGate::fence, &GpuGate::free}) {
    const GateHold under_way = (gate.*call)();
    EXPECT_FALSE(gate.pause(Clock::now() + 1ms));
    EXPECT_TRUE(gate.try_connect());
  }
}

}  // namespace
}  // namespace manyworld::detail
