// The machinery under the demos: payloads, ledgers, verdicts and child processes.
#include <gtest/gtest.h>

#include <csignal>
#include <system_error>

#include "chaos/report.hpp"
#include "demo.hpp"

namespace manyworld::test {
namespace {

using tools::FaultKind;
using tools::Ledger;
using tools::Stamp;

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

/// A sender that rests for 10 ms, under a watchdog of 2 s.
class ChaosLedger : public ::testing::Test {
 protected:
  static Ledger::Time at(Duration time) { return Ledger::Time(time); }
  Ledger& ledger() { return ledger_; }

  void receive(std::uint64_t sequence, Duration time, bool last = false) {
    ledger_.received(Stamp{.stream = 1, .sequence = sequence, .last = last}, at(time));
  }
  Words failures(Duration time) {
    ledger_.close(at(time));
    return find_failures(std::span(&ledger_.tally(), 1), 2s);
  }

 private:
  Ledger ledger_{"w", 1, 10ms};
};

TEST_F(ChaosLedger, TimesAnOutageAndDoesNotCallItAPause) {
  receive(0, 1s);
  receive(1, 1040ms);
  ledger().struck(FaultKind::freeze, at(1050ms));
  receive(2, 1051ms);  // Sent before the fault.
  ledger().lost(at(3100ms));
  ledger().restarted(at(5s));
  receive(0, 5007ms);
  receive(1, 5017ms, true);
  ledger().lost(at(5018ms));  // The sender leaves.

  EXPECT_EQ(failures(9s), Words{});
  EXPECT_EQ(format_table(std::span(&ledger().tally(), 1)),
            (Words{"world  fault   messages  corrupt  missing  time to notice  time to heal  "
                   "longest pause while healthy",
                   "w      freeze         5        0        0          2.05 s        7.0 ms  "
                   "                      30 ms"}));
}

TEST_F(ChaosLedger, FailsOnDamagedForeignAndRepeatedMessages) {
  ledger().received(std::nullopt, at(0s));
  ledger().received(Stamp{.stream = 2, .sequence = 1}, at(0s));
  receive(2, 0s);
  receive(2, 0s);
  receive(3, 0s, true);
  EXPECT_EQ(failures(0s), Words{"w had 3 corrupt messages"});
}

TEST_F(ChaosLedger, FailsOnMissingFirstMiddleAndLastMessages) {
  receive(1, 0s);
  receive(3, 0s);
  EXPECT_EQ(failures(0s), Words{"w had 3 missing messages"});
}

TEST_F(ChaosLedger, FailsOnAFaultThatIsNeitherNoticedNorHealed) {
  receive(0, 0s);
  ledger().struck(FaultKind::kill, at(0s));
  ledger().restarted(at(1s));
  receive(1, 2s);  // From the old session.
  EXPECT_EQ(failures(9s), (Words{"w did not notice the kill", "w did not heal after the kill"}));
}

TEST_F(ChaosLedger, ExcusesOnlyThePartOfAPauseThatLiesInTheExcuse) {
  receive(0, 0s);
  ledger().excuse(at(10ms), at(2010ms));
  receive(1, 2040ms);
  EXPECT_EQ(ledger().tally().longest_pause, 30ms);
  EXPECT_EQ(ledger().tally().longest_excused_pause, 2030ms);
  receive(2, 3050ms, true);
  EXPECT_EQ(failures(4s).size(), 1U);
}

TEST_F(ChaosLedger, SumsUpManyOutages) {
  receive(0, 0s);
  for (int i = 1; i <= 3; ++i) {
    ledger().struck(i == 2 ? FaultKind::freeze : FaultKind::kill, at(i * 100ms));
    ledger().lost(at(i * 101ms));
    ledger().restarted(at(i * 110ms));
    if (i < 3) receive(0, i * 120ms);
  }
  const std::string row = format_table(std::span(&ledger().tally(), 1)).at(1);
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
    std::vector<Duration> calms;
    for (const auto& fault : tools::random_faults(50, 3, seed)) calms.push_back(fault.calm);
    return calms;
  };
  EXPECT_EQ(moments(1), moments(1));
  EXPECT_NE(moments(1), moments(2));

  const tools::Schedule schedule = tools::random_faults(50, 3, 1);
  EXPECT_EQ(std::ranges::count(schedule, FaultKind::freeze, &tools::Fault::kind), 25);
  EXPECT_EQ(std::ranges::min(schedule, {}, &tools::Fault::rank).rank, 1);
  EXPECT_EQ(std::ranges::max(schedule, {}, &tools::Fault::rank).rank, 3);
}

TEST_F(ChaosLedger, FailsOnAPauseOfHalfTheTimeoutBeyondTheInterval) {
  receive(0, 0s);
  receive(1, 1009ms);
  EXPECT_EQ(find_failures(std::span(&ledger().tally(), 1), 2s), Words{});
  receive(2, 2019ms, true);
  const Words found = failures(3s);
  ASSERT_EQ(found.size(), 1U);
  EXPECT_TRUE(found[0].starts_with("w paused for 1.00 s")) << found[0];
}

TEST_F(ChaosLedger, FailsOnAWorldThatNeverStarts) {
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
