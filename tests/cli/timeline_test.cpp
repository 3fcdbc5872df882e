// How the timeline matches events to faults, in interleavings that real runs rarely hit.
#include <gtest/gtest.h>

#include <csignal>
#include <fstream>

#include "chaos/summary.hpp"
#include "process/scratch.hpp"
#include "text/arguments.hpp"

namespace manyworld::tools {
namespace {

using namespace std::chrono_literals;
using Outcome = Incident::Outcome;

/// Three ranks in one world. The first incarnation of rank N is N + 10.
class ThreeRanks : public ::testing::Test {
 protected:
  ThreeRanks() {
    for (int rank = 0; rank < 3; ++rank) timeline.started(rank, 100 + rank, at(0s));
    for (int rank = 0; rank < 3; ++rank) {
      for (const int step : {1, 2}) see(rank, EventKind::peer_joined, 10 + (rank + step) % 3, 1s);
    }
  }

  static Timeline::Time at(Duration time) { return Timeline::Time(time); }

  void see(int rank, EventKind kind, int other, Duration time, int own = 0) {
    timeline.add_event(rank, {.time = at(time),
                              .kind = kind,
                              .world = "w",
                              .incarnation = static_cast<std::uint64_t>(own == 0 ? rank + 10 : own),
                              .peer_incarnation = static_cast<std::uint64_t>(other)});
  }

  const Incident& reviewed(Duration time) {
    timeline.update_outcomes(at(time));
    return timeline.incidents().back();
  }

  void kill_and_restart_rank_1() {
    timeline.fault_injected(1, FaultKind::kill, at(2s));
    timeline.ended(1, {.signal = SIGKILL}, true, at(2010ms));
    see(2, EventKind::peer_lost, 11, 2005ms);
    see(0, EventKind::peer_lost, 11, 2002ms);
    timeline.started(1, 200, at(3s));
    see(0, EventKind::peer_joined, 21, 3100ms);
    see(1, EventKind::peer_joined, 10, 3100ms, 21);
  }

  Timeline timeline{0, 3, at(0s), 10s};
};

TEST_F(ThreeRanks, AKillIsNoticedByTheFirstWitnessAndHealedByTheLast) {
  kill_and_restart_rank_1();
  EXPECT_EQ(reviewed(4s).outcome, Outcome::open);
  see(2, EventKind::peer_joined, 21, 4250ms);
  EXPECT_EQ(describe_notice(reviewed(5s)), "2.0 ms");
  EXPECT_EQ(describe_healing(reviewed(5s)), "1.25 s");
  EXPECT_EQ(judge(timeline).word, "PASSED");
}

TEST_F(ThreeRanks, AStrangerInTheVictimsPlaceIsNoHealing) {
  kill_and_restart_rank_1();
  see(2, EventKind::peer_joined, 99, 4s);
  EXPECT_EQ(reviewed(12s).outcome, Outcome::open);
  EXPECT_EQ(describe_healing(reviewed(13s)), "never");
  EXPECT_TRUE(judge(timeline).failed());
}

TEST_F(ThreeRanks, AWitnessThatHasFinishedIsNotWaitedFor) {
  kill_and_restart_rank_1();
  timeline.ended(2, {.code = 0}, false, at(4s));
  EXPECT_EQ(describe_healing(reviewed(4s)), "100 ms");
}

TEST_F(ThreeRanks, AShortFreezeBreaksNothingUnlessAWatchdogFiresLate) {
  timeline.fault_injected(1, FaultKind::freeze, at(2s));
  timeline.thawed(1, at(3s));
  EXPECT_EQ(reviewed(4s).outcome, Outcome::within_timeout);

  timeline.fault_injected(1, FaultKind::freeze, at(5s));
  timeline.thawed(1, at(7s));
  EXPECT_EQ(reviewed(7s).outcome, Outcome::open);
  see(0, EventKind::peer_lost, 11, 7001ms);
  see(1, EventKind::peer_lost, 10, 7002ms);  // The victim's own view is no notice.
  see(0, EventKind::peer_joined, 11, 7020ms);
  EXPECT_EQ(describe_healing(reviewed(8s)), "20 ms");
  EXPECT_EQ(reviewed(8s).notices.size(), 1U);
}

TEST_F(ThreeRanks, ACrashThatOthersSawFirstKeepsItsNotices) {
  see(0, EventKind::peer_lost, 11, 2s);
  timeline.failed(1, {.signal = SIGSEGV}, at(2010ms));
  timeline.ended(1, {.signal = SIGSEGV}, true, at(2010ms));
  EXPECT_EQ(reviewed(3s).witnesses, (std::set{0, 2}));
  EXPECT_EQ(reviewed(3s).at, 2s);
  timeline.close(at(3s));
  EXPECT_EQ(describe_healing(reviewed(3s)), "cut short");
}

TEST(EventFile, WaitsForAHalfWrittenLineAndSkipsWhatItCannotRead) {
  const TemporaryDirectory directory;
  EventFile events(directory.path() + "/events");
  std::ofstream file(events.path());
  file << "junk\n5\tnew_kind\tw\t0\t1\t1\t2\t\n7\tpeer_lost\tw\x1b\t0\t1\t1\t2\tsil" << std::flush;
  EXPECT_TRUE(events.read().empty());
  file << "ent\ta later field\n" << std::flush;
  const std::vector<EventRecord> read = events.read();
  ASSERT_EQ(read.size(), 1U);
  EXPECT_EQ(read[0].world + read[0].cause, "w\\x1bsilent");
  EXPECT_EQ(read[0].peer_incarnation, 2U);
  EXPECT_TRUE(events.read().empty());
}

TEST(ToolText, ReadsTimesAsPeopleWriteThemAndQuotesCommandsForAShell) {
  for (const char* text : {"90", "90s", " 90 S ", "1.5m", "1.5 min", "90000ms", "0.025h", "9e1"}) {
    EXPECT_EQ(to_duration("--flag", text, "0"), 90s) << text;
  }
  for (const char* text : {"", "s", "1,5", "1:30", "1m30s", "-1", "inf", "1d", "1e300"}) {
    EXPECT_THROW(to_duration("--flag", text, "0"), BadArgument) << text;
  }
  EXPECT_EQ(format_command({std::string("\xe2\x80") + "\xae" + "txt"}), R"($'\xe2\x80\xaetxt')");
  EXPECT_EQ(format_command({"a=b", "", "$(it's)", "\\'\n"}), R"(a=b '' '$(it'\''s)' $'\\\'\x0a')");
}

}  // namespace
}  // namespace manyworld::tools
