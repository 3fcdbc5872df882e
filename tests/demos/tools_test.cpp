// The machinery under the demos: payloads, stream checks, verdicts and child processes.
#include <gtest/gtest.h>

#include <csignal>
#include <system_error>

#include "chaos/memory_floors.hpp"
#include "chaos/summary.hpp"
#include "demo.hpp"

namespace manyworld::test {
namespace {

using tools::FaultKind;
using tools::Stamp;
using tools::StreamChecker;

Message message_of(const Stamp& stamp, std::size_t bytes) {
  const tools::Payload payload = make_payload(stamp, bytes);
  return {.tensors = {payload.tensor}, .metadata = payload.metadata};
}

TEST(ChaosPayload, AnyFlippedByteIsCaught) {
  const Stamp stamp{.stream = 3, .sequence = 41, .last = true};
  for (const std::size_t bytes : {1U, 8U, 29U}) {
    Message message = message_of(stamp, bytes);
    for (const std::span<std::byte> part :
         {message.tensors[0].bytes(), std::as_writable_bytes(std::span(message.metadata))}) {
      for (std::byte& byte : part) {
        byte ^= std::byte{0x80};
        EXPECT_FALSE(tools::verify_payload(message));
        byte ^= std::byte{0x80};
      }
    }
    EXPECT_EQ(tools::verify_payload(message), stamp);
  }
}

TEST(ChaosPayload, StaleShortAndForeignTensorsAreCaught) {
  Message message = message_of({.sequence = 2}, 64);
  const Tensor whole = message.tensors[0];
  for (const Tensor& wrong :
       {message_of({.sequence = 1}, 64).tensors[0], whole.view({56}), Tensor::of({1.0F})}) {
    message.tensors[0] = wrong;
    EXPECT_FALSE(tools::verify_payload(message));
  }
  EXPECT_FALSE(tools::verify_payload({}));
}

/// Rank 0 receives from rank 1, which sleeps for 10 ms between messages. The watchdog has 2 s.
class ChaosStream : public ::testing::Test {
 protected:
  ChaosStream() {
    for (const int rank : {0, 1}) timeline_.started(rank, 100 + rank, at(0s));
  }

  static StreamChecker::Time at(Duration time) { return StreamChecker::Time(time); }
  StreamChecker& checker() { return checker_; }

  void receive(std::uint64_t sequence, Duration time, bool last = false) {
    if (checker_.received(Stamp{.stream = 1, .sequence = sequence, .last = last}, at(time))) {
      timeline_.heard_from(0, 1, incarnation_, at(time));
    }
    timeline_.update_outcomes(at(time));
  }
  void inject(FaultKind kind, Duration time) {
    timeline_.fault_injected(1, kind, at(time));
    checker_.fault_injected(at(time));
  }
  /// Later messages come from a new incarnation.
  void lose(Duration time) {
    checker_.lost(at(time));
    timeline_.lost(0, incarnation_++, at(time));
  }
  void restart(Duration time) {
    timeline_.ended(1, {.signal = SIGKILL}, true, at(time));
    timeline_.started(1, 200, at(time));
  }

  Words table() { return format_stream_table(std::span(&checker_.totals(), 1), timeline_); }
  Words failures_so_far() {
    return find_stream_failures(std::span(&checker_.totals(), 1), timeline_, 2s);
  }
  Words failures(Duration time) {
    checker_.close(at(time));
    timeline_.close(at(time));
    return failures_so_far();
  }

 private:
  StreamChecker checker_{"w", 1, 10ms};
  tools::Timeline timeline_{0, 2, at(0s), std::nullopt};
  std::uint64_t incarnation_ = 1;
};

TEST_F(ChaosStream, TimesAnOutageAndDoesNotCallItAPause) {
  receive(0, 1s);
  receive(1, 1040ms);
  inject(FaultKind::freeze, 1050ms);
  receive(2, 1051ms);  // Sent before the fault.
  lose(3100ms);
  restart(5s);
  receive(0, 5007ms);
  receive(1, 5017ms, true);
  lose(5018ms);  // The sender leaves.

  EXPECT_EQ(failures(9s), Words{});
  EXPECT_EQ(table(),
            (Words{"world  fault   messages  corrupt  missing  time to notice  time to heal  "
                   "longest pause while healthy",
                   "w      freeze         5        0        0          2.05 s        7.0 ms  "
                   "                      30 ms"}));
}

TEST_F(ChaosStream, FailsOnDamagedForeignAndRepeatedMessages) {
  checker().received(std::nullopt, at(0s));
  checker().received(Stamp{.stream = 2, .sequence = 1}, at(0s));
  receive(2, 0s);
  receive(2, 0s);
  receive(3, 0s, true);
  EXPECT_EQ(failures(0s), Words{"w had 3 corrupt messages"});
}

TEST_F(ChaosStream, FailsOnMissingFirstMiddleAndLastMessages) {
  receive(1, 0s);
  receive(3, 0s);
  EXPECT_EQ(failures(0s), Words{"w had 3 missing messages"});
}

TEST_F(ChaosStream, FailsOnAFaultThatIsNeitherNoticedNorHealed) {
  receive(0, 0s);
  inject(FaultKind::kill, 0s);
  restart(1s);
  receive(1, 2s);  // From the old session.
  EXPECT_EQ(failures(9s), (Words{"w did not notice the kill", "w did not heal after the kill"}));
}

TEST_F(ChaosStream, ExcusesOnlyThePartOfAPauseThatLiesInTheExcuse) {
  receive(0, 0s);
  checker().excuse(at(10ms), at(2010ms));
  receive(1, 2040ms);
  EXPECT_EQ(checker().totals().longest_pause, 30ms);
  EXPECT_EQ(checker().totals().longest_excused_pause, 2030ms);
  receive(2, 3050ms, true);
  EXPECT_EQ(failures(4s).size(), 1U);
}

TEST_F(ChaosStream, SumsUpManyOutages) {
  receive(0, 0s);
  for (int i = 1; i <= 3; ++i) {
    inject(i == 2 ? FaultKind::freeze : FaultKind::kill, i * 100ms);
    lose(i * 101ms);
    restart(i * 110ms);
    if (i < 3) receive(0, i * 120ms);
  }
  const std::string row = table().at(1);
  for (const char* cell : {"2 kills, 1 freeze ", "up to 3.0 ms", "never"}) {
    EXPECT_NE(row.find(cell), std::string::npos) << row;
  }
}

TEST(ChaosMemory, ALeakRaisesTheFloorAndAPeakDoesNot) {
  using Samples = std::vector<std::size_t>;
  EXPECT_TRUE(tools::memory_floors(Samples{100, 900, 100, 500, 105, 900}).flat_within(10));
  EXPECT_FALSE(tools::memory_floors(Samples{100, 900, 110, 115, 120, 125}).flat_within(10));
}

TEST(ChaosSchedule, ASeedFixesTheRandomFaults) {
  const auto moments = [](std::uint64_t seed) {
    std::vector<Duration> quiet_times;
    for (const auto& fault : tools::random_faults(50, 3, seed))
      quiet_times.push_back(fault.quiet_before);
    return quiet_times;
  };
  EXPECT_EQ(moments(1), moments(1));
  EXPECT_NE(moments(1), moments(2));

  const tools::Schedule schedule = tools::random_faults(50, 3, 1);
  EXPECT_EQ(std::ranges::count(schedule, FaultKind::freeze, &tools::Fault::kind), 25);
  EXPECT_EQ(std::ranges::min(schedule, {}, &tools::Fault::rank).rank, 1);
  EXPECT_EQ(std::ranges::max(schedule, {}, &tools::Fault::rank).rank, 3);
}

TEST_F(ChaosStream, FailsOnAPauseOfHalfTheTimeoutBeyondTheInterval) {
  receive(0, 0s);
  receive(1, 1009ms);
  EXPECT_EQ(failures_so_far(), Words{});
  receive(2, 2019ms, true);
  const Words found = failures(3s);
  ASSERT_EQ(found.size(), 1U);
  EXPECT_TRUE(found[0].starts_with("w paused for 1.00 s")) << found[0];
}

TEST_F(ChaosStream, FailsOnAWorldThatNeverStarts) {
  EXPECT_EQ(failures(9s), Words{"w received nothing"});
}

TEST(ChildProcess, GetsItsEnvironmentAndInputAndOutlivesTheThreadThatStartedIt) {
  std::optional<tools::Child> started;
  std::jthread([&started] {
    started.emplace(tools::ChildOptions{.argv = {"sh", "-c", "echo $WORD; cat; exit 3"},
                                        .environment = {{"WORD", "hello"}}});
  }).join();
  if (!started) FAIL();
  tools::Child& child = *started;
  EXPECT_EQ(child.read_line(patience), "hello");
  EXPECT_EQ(child.read_line(moment), std::nullopt);
  EXPECT_EQ(child.wait_for(0s), std::nullopt);

  EXPECT_TRUE(child.write("no newline"));
  child.close_input();
  EXPECT_EQ(child.wait_for(patience), tools::ExitStatus{.code = 3});
  EXPECT_EQ(child.read_line(patience), "no newline");
  EXPECT_TRUE(child.output_ended());
}

TEST(ChildProcess, IsReapedByItsDestructorEvenWhenFrozen) {
  pid_t pid = 0;
  {
    tools::Child child({.argv = {"cat"}});
    pid = child.pid();
    child.freeze();
    EXPECT_EQ(state_of(pid), 'T');
  }
  EXPECT_EQ(state_of(pid), 0);
}

TEST(ChildProcess, ReportsAMissingProgramAndADeadReader) {
  EXPECT_THROW(tools::Child({.argv = {"/no/such/program"}}), std::system_error);
  tools::Child child({.argv = {"cat"}});
  EXPECT_EQ(child.kill().signal, SIGKILL);
  EXPECT_FALSE(child.write("anybody?"));
}

}  // namespace
}  // namespace manyworld::test
