// Scripts of joining and healing, played to the Directory and the MembershipView.
#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "core/text.hpp"
#include "worlds/membership/directory.hpp"
#include "worlds/membership/membership_view.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;
using Trace = std::vector<std::string>;

// Incarnations. The tens are the rank, and the units count its runs.
constexpr std::uint64_t host = 1;
constexpr std::uint64_t next_host = 2;

Roster::Entry run(std::uint64_t incarnation) {
  return {static_cast<int>(incarnation / 10), incarnation, cat("at", incarnation)};
}

/// Each step returns the announcements that it causes, as "to RANK: INCARNATIONS epoch COUNTER".
class HostScript {
 public:
  explicit HostScript(int size, std::uint64_t incarnation = host) : directory(size, incarnation) {}

  Trace admit(std::uint64_t incarnation) {
    directory.admit(run(incarnation), actions_);
    return trace();
  }
  Trace release(int rank) {
    directory.release(rank, actions_);
    return trace();
  }

  Directory directory;

 private:
  Trace trace() {
    Trace lines;
    for (const auto& [rank, roster] : std::exchange(actions_, {})) {
      std::string& line = lines.emplace_back(cat("to ", rank, ":"));
      for (const Roster::Entry& entry : roster.entries) line += cat(" ", entry.incarnation);
      if (roster.epoch) line += cat(" epoch ", roster.epoch->counter);
    }
    return lines;
  }

  Directory::Actions actions_;
};

/// Each step gives the member one input and a tick, and returns what it then wants done.
class MemberScript {
 public:
  MemberScript(int rank, int size) : member(rank, size, "host") {}

  Trace pass(Duration time = {}) {
    now += time;
    member.tick(now, actions_);
    Trace lines;
    for (const MembershipView::Action& action : std::exchange(actions_, {}))
      lines.push_back(text(action));
    return lines;
  }
  Trace connect(std::uint64_t incarnation) {
    member.on_connected(run(incarnation).rank, incarnation, now);
    return pass();
  }
  Trace lose(int rank) {
    member.on_disconnected(rank, false, now);
    return pass();
  }
  Trace goodbye(int rank) {
    member.on_disconnected(rank, true, now);
    return pass();
  }
  Trace refuse(int rank, RefusalCode code, const std::string& reason = "no") {
    member.on_dial_failed(rank, {code, reason}, now, actions_);
    return pass();
  }
  Trace roster(const std::vector<std::uint64_t>& runs, std::optional<Epoch> epoch = {}) {
    Roster news{{}, epoch};
    for (const std::uint64_t incarnation : runs) news.entries.push_back(run(incarnation));
    member.on_roster(news, actions_);
    return pass();
  }

  MembershipView member;
  TimePoint now = TimePoint() + 1h;

 private:
  static std::string text(const MembershipView::Action& action) {
    using Kind = MembershipView::Action::Kind;
    if (action.kind == Kind::dial) return cat("dial ", action.text, " for ", action.incarnation);
    if (action.kind == Kind::end_session) return cat("end ", action.rank);
    if (action.kind == Kind::close) return cat("close ", to_string(action.code));
    return "formed";
  }

  MembershipView::Actions actions_;
};

const Trace nothing;
const Trace formed{"formed"};
const Trace dial_host{"dial host for 0"};

/// Rank 1 or 2 in a world of three that has been whole for a while.
MemberScript in_whole_world(int rank) {
  MemberScript script(rank, 3);
  script.pass();
  script.connect(host);
  script.roster({11, 21}, Epoch{host, 1});
  EXPECT_EQ(script.connect(rank == 1 ? 21 : 11), formed);
  EXPECT_EQ(script.pass(1s), nothing);
  return script;
}

TEST(Directory, TellsTheOthersOfANewcomerBeforeTheNewcomerCanDialThem) {
  HostScript script(4);
  EXPECT_EQ(script.admit(21), (Trace{"to 2: 21"}));
  EXPECT_EQ(script.admit(11), (Trace{"to 2: 11", "to 1: 11 21"}));
  EXPECT_EQ(script.admit(31),
            (Trace{"to 1: 31 epoch 1", "to 2: 31 epoch 1", "to 3: 11 21 31 epoch 1"}));
}

TEST(Directory, HasAnEpochOnlyWhileTheRosterIsComplete) {
  HostScript script(3);
  script.admit(11);
  EXPECT_FALSE(script.directory.epoch());
  script.admit(21);
  EXPECT_EQ(script.directory.epoch(), (Epoch{host, 1}));
  EXPECT_EQ(script.release(1), (Trace{"to 2:"}));
  EXPECT_FALSE(script.directory.epoch());
  EXPECT_EQ(script.admit(12), (Trace{"to 2: 12 epoch 2", "to 1: 12 21 epoch 2"}));
}

TEST(Directory, AWorldOfOneHasAnEpochFromTheStart) {
  EXPECT_EQ(Directory(1, host).epoch(), (Epoch{host, 1}));
}

TEST(Directory, ASuccessorsEpochDiffersEvenWithTheSameCounterAndMembers) {
  HostScript first(2, host);
  HostScript second(2, next_host);
  EXPECT_EQ(first.admit(11), second.admit(11));
  EXPECT_NE(first.directory.epoch(), second.directory.epoch());
}

TEST(Directory, TheIncumbentWinsUntilItsSessionEnds) {
  HostScript script(2);
  script.admit(11);
  EXPECT_FALSE(script.directory.may_claim(1, 12));
  script.release(1);
  EXPECT_TRUE(script.directory.may_claim(1, 12));
  script.admit(12);
  EXPECT_FALSE(script.directory.may_claim(1, 11));
}

TEST(Directory, AnIncarnationSupersedesItselfInANewEpoch) {
  HostScript script(2);
  script.admit(11);
  EXPECT_TRUE(script.directory.may_claim(1, 11));
  EXPECT_EQ(script.admit(11), (Trace{"to 1: 11 epoch 2"}));
}

TEST(Directory, ReleasingAFreeRankChangesNothing) {
  HostScript script(3);
  script.admit(11);
  EXPECT_EQ(script.release(2), nothing);
  script.admit(21);
  EXPECT_EQ(script.directory.epoch(), (Epoch{host, 1}));
}

TEST(MembershipView, DialsTheHostAndThenOnlyLowerRanks) {
  MemberScript script(2, 4);
  EXPECT_EQ(script.pass(), dial_host);
  EXPECT_EQ(script.pass(1s), nothing);
  EXPECT_EQ(script.connect(host), nothing);
  EXPECT_EQ(script.roster({11, 21, 31}, Epoch{host, 1}), (Trace{"dial at11 for 11"}));
  EXPECT_TRUE(script.member.expects(3, 31));
  EXPECT_FALSE(script.member.expects(3, 32));
  EXPECT_EQ(script.connect(31), nothing);
  EXPECT_EQ(script.connect(11), formed);
  EXPECT_EQ(script.member.next_tick(), never);
}

TEST(MembershipView, TheHostDialsNobodyAndFormsEachTimeItIsWhole) {
  MemberScript script(0, 2);
  EXPECT_EQ(script.pass(), nothing);
  EXPECT_EQ(script.connect(11), formed);
  EXPECT_EQ(script.lose(1), nothing);
  EXPECT_EQ(script.member.next_tick(), never);
  EXPECT_EQ(script.connect(12), formed);
}

TEST(MembershipView, AWorldOfOneFormsAtOnceAndOnlyOnce) {
  MemberScript script(0, 1);
  EXPECT_EQ(script.pass(), formed);
  EXPECT_EQ(script.pass(1s), nothing);
}

TEST(MembershipView, ACutPairHealsByItselfWithTheHigherRankDialling) {
  MemberScript lower = in_whole_world(1);
  MemberScript higher = in_whole_world(2);
  EXPECT_EQ(lower.lose(2), nothing);
  EXPECT_EQ(higher.lose(1), (Trace{"dial at11 for 11"}));
  EXPECT_TRUE(lower.member.expects(2, 21));
  EXPECT_EQ(lower.connect(21), formed);
  EXPECT_EQ(higher.connect(11), formed);
  EXPECT_EQ(higher.member.epoch(), (Epoch{host, 1}));
}

TEST(MembershipView, APairHealsWhileTheHostIsAway) {
  MemberScript script = in_whole_world(2);
  EXPECT_EQ(script.lose(0), dial_host);
  EXPECT_FALSE(script.member.epoch());
  EXPECT_EQ(script.lose(1), (Trace{"dial at11 for 11"}));
}

TEST(MembershipView, AbsenceFromARestartedHostsRosterMeansNothing) {
  MemberScript script = in_whole_world(1);
  EXPECT_EQ(script.lose(0), dial_host);
  EXPECT_EQ(script.connect(next_host), formed);
  EXPECT_EQ(script.roster({11}), nothing);
  EXPECT_TRUE(script.member.expects(2, 21));
  EXPECT_EQ(script.roster({21}, Epoch{next_host, 1}), nothing);
  EXPECT_EQ(script.member.epoch(), (Epoch{next_host, 1}));
}

TEST(MembershipView, AnotherIncarnationInARankEndsItsSession) {
  MemberScript script = in_whole_world(2);
  EXPECT_EQ(script.roster({12}, Epoch{host, 2}), (Trace{"end 1"}));
  EXPECT_EQ(script.lose(1), (Trace{"dial at12 for 12"}));
  EXPECT_EQ(script.connect(12), formed);
}

TEST(MembershipView, AReplacedHigherRankIsNoLongerExpected) {
  MemberScript script = in_whole_world(1);
  EXPECT_EQ(script.roster({22}, Epoch{host, 2}), (Trace{"end 2"}));
  EXPECT_FALSE(script.member.expects(2, 21));
  EXPECT_TRUE(script.member.expects(2, 22));
}

TEST(MembershipView, NewsOfAReplacementCutsTheBackoffShort) {
  MemberScript script = in_whole_world(2);
  script.lose(1);
  EXPECT_EQ(script.refuse(1, RefusalCode::not_yet), nothing);
  EXPECT_EQ(script.roster({12}), (Trace{"dial at12 for 12"}));
}

TEST(MembershipView, ANewcomerKeepsTryingForATakenRankAndKnowsWhy) {
  MemberScript script(1, 2);
  script.pass();
  EXPECT_EQ(script.refuse(0, RefusalCode::rank_taken, "pid 7 has it"), dial_host);
  EXPECT_NE(script.member.dial_failure(0).find("pid 7 has it"), std::string::npos);
  EXPECT_EQ(script.connect(host), formed);
  EXPECT_EQ(script.member.dial_failure(0), "");
}

TEST(MembershipView, OneThatHeldTheRankAndFindsItTakenWasReplaced) {
  MemberScript script = in_whole_world(1);
  script.lose(0);
  EXPECT_EQ(script.refuse(0, RefusalCode::rank_taken), (Trace{"close replaced"}));
  EXPECT_EQ(script.member.next_tick(), never);
}

TEST(MembershipView, AnEvictionByAnyRankClosesIt) {
  for (const int rank : {0, 1}) {
    MemberScript script = in_whole_world(2);
    script.lose(rank);
    EXPECT_EQ(script.refuse(rank, RefusalCode::evicted), (Trace{"close evicted"}));
    EXPECT_EQ(script.member.next_tick(), never);
  }
}

TEST(MembershipView, OnlyTheHostsWireVersionIsFinal) {
  MemberScript script = in_whole_world(2);
  // Another job may have taken over a dead member's port.
  script.lose(1);
  EXPECT_EQ(script.refuse(1, RefusalCode::wire_version), nothing);
  EXPECT_EQ(script.pass(MembershipView::longest_backoff), (Trace{"dial at11 for 11"}));
  script.lose(0);
  EXPECT_EQ(script.refuse(0, RefusalCode::wire_version), (Trace{"close incompatible"}));
}

// Two ranks can be on one GPU that the host is not on.
TEST(MembershipView, AnyRankThatWasDialledCanFindItIncompatible) {
  for (const int rank : {0, 1}) {
    MemberScript script = in_whole_world(2);
    script.lose(rank);
    EXPECT_EQ(script.refuse(rank, RefusalCode::incompatible), (Trace{"close incompatible"}));
  }
}

TEST(MembershipView, AnUnknownWorldOrRefusalMeansRetry) {
  for (const RefusalCode code : {RefusalCode::unknown_world, RefusalCode{200}}) {
    MemberScript script(1, 2);
    script.pass();
    EXPECT_EQ(script.refuse(0, code), dial_host);
  }
}

TEST(MembershipView, RedialsAHostThatLeftButNoOtherRankThatDid) {
  MemberScript script = in_whole_world(2);
  EXPECT_EQ(script.goodbye(1), nothing);
  EXPECT_EQ(script.member.next_tick(), never);
  EXPECT_EQ(script.goodbye(0), dial_host);
  EXPECT_TRUE(script.member.ever_formed());
}

TEST(MembershipView, AGoodbyeThatComesAfterNewsOfTheSuccessorStillLeadsToADial) {
  MemberScript script = in_whole_world(2);
  script.roster({12});
  EXPECT_EQ(script.goodbye(1), (Trace{"dial at12 for 12"}));
}

TEST(MembershipView, FormsEvenIfTheHostLeftBeforeItMetTheLastRank) {
  MemberScript script(2, 3);
  script.pass();
  script.connect(host);
  script.roster({11, 21}, Epoch{host, 1});
  EXPECT_EQ(script.goodbye(0), dial_host);
  EXPECT_FALSE(script.member.ever_formed());
  EXPECT_EQ(script.connect(11), formed);
}

TEST(MembershipView, DoesNotFormFromRanksThatWereNeverThereTogether) {
  MemberScript script(1, 4);
  script.pass();
  script.connect(host);
  script.roster({11, 21});
  script.connect(21);
  script.goodbye(2);
  script.roster({31});
  EXPECT_EQ(script.connect(31), nothing);
  EXPECT_EQ(script.roster({22}, Epoch{host, 1}), nothing);
  EXPECT_EQ(script.connect(22), formed);
}

TEST(MembershipView, BackoffDoublesUpToItsCap) {
  MemberScript script(1, 2);
  script.pass();
  EXPECT_EQ(script.refuse(0, RefusalCode::not_yet), dial_host);
  Duration expected = MembershipView::first_backoff;
  for (int attempt = 0; attempt < 100; ++attempt) {
    ASSERT_EQ(script.refuse(0, RefusalCode::not_yet), nothing);
    ASSERT_EQ(script.member.next_tick(), script.now + expected);
    ASSERT_EQ(script.pass(expected - 1ns), nothing);
    ASSERT_EQ(script.pass(1ns), dial_host);
    expected = std::min(2 * expected, MembershipView::longest_backoff);
  }
}

TEST(MembershipView, AFullHostIsAskedLessOftenButOneThatDiesAsOftenAsEver) {
  MemberScript script(1, 2);
  for (int attempt = 0; attempt < 20; ++attempt) {
    script.pass(MembershipView::longest_backoff_if_busy);
    script.refuse(0, RefusalCode::busy);
  }
  EXPECT_EQ(script.member.next_tick(), script.now + MembershipView::longest_backoff_if_busy);
  EXPECT_EQ(script.pass(MembershipView::longest_backoff_if_busy), dial_host);
  script.refuse(0, RefusalCode::not_yet);
  EXPECT_EQ(script.member.next_tick(), script.now + MembershipView::longest_backoff);
}

TEST(MembershipView, SessionsThatEndAtOnceBackOffButALastingOneStartsAfresh) {
  MemberScript script(1, 2);
  for (int attempt = 0; attempt < 20; ++attempt) {
    script.pass(MembershipView::longest_backoff);
    script.connect(host);
    script.lose(0);
  }
  EXPECT_EQ(script.member.next_tick(), script.now + MembershipView::longest_backoff);
  script.pass(MembershipView::longest_backoff);
  script.connect(host);
  script.pass(1s);
  EXPECT_EQ(script.lose(0), dial_host);
}

}  // namespace
}  // namespace manyworld::detail
