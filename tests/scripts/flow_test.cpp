// Scripts of credits, wants and matching, played to the SendQueue and the Matcher.
#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>
#include <vector>

#include "protocol/matcher.hpp"
#include "protocol/send_queue.hpp"

namespace manyworld::detail {
namespace {

using Flow = FlowAction::Kind;
using Plan = std::vector<FlowAction>;
using Sequences = std::vector<std::uint64_t>;

constexpr std::size_t window_bytes = 4000;

Sequences sequences(const List<Arrival>& list) {
  Sequences all;
  list.for_each([&](const Arrival& arrival) { all.push_back(arrival.sequence); });
  return all;
}

class Sending : public testing::Test {
 protected:
  Send* push(Tag tag, std::size_t cost = 1000) {
    Send& send = sends_.emplace_back(Send{{}, tag, cost});
    queue.push(send);
    return &send;
  }

  SendQueue queue;

 private:
  std::deque<Send> sends_;
};

TEST_F(Sending, GoesInOrderWhileAnyCreditIsLeft) {
  const std::vector sends{push(1), push(2), push(1)};
  EXPECT_EQ(queue.next().send, nullptr);
  queue.grant(1001);
  EXPECT_EQ(queue.next().send, sends[0]);
  EXPECT_EQ(queue.next().send, sends[1]);
  EXPECT_EQ(queue.next().send, nullptr);
  queue.grant(999);
  EXPECT_TRUE(queue.blocked());
  queue.grant(1);
  EXPECT_EQ(queue.next().send, sends[2]);
}

TEST_F(Sending, AWantLetsOneMessageOfItsTagOvertakeOtherTags) {
  const std::vector sends{push(1), push(2), push(2)};
  queue.want(7, 2);
  const SendQueue::Turn turn = queue.next();
  EXPECT_EQ(turn.send, sends[1]);
  EXPECT_EQ(turn.want, 7U);
  EXPECT_EQ(queue.next().send, nullptr);
  queue.want(8, any_tag);
  EXPECT_EQ(queue.next().send, sends[0]);
}

TEST_F(Sending, AWantWaitsForItsTagWithoutHoldingUpOtherWants) {
  const Send* first = push(1);
  queue.want(7, 2);
  queue.want(8, 1);
  EXPECT_EQ(queue.next().send, first);
  const Send* second = push(2);
  EXPECT_EQ(queue.next().send, second);
}

TEST_F(Sending, AWantIsNotSpentWhileThereIsCreditAndIsVoidOnceWithdrawn) {
  push(2);
  push(2);
  queue.grant(1);
  queue.want(7, 2);
  EXPECT_EQ(queue.next().want, 0U);
  queue.unwant(7);
  EXPECT_EQ(queue.next().send, nullptr);
}

TEST_F(Sending, ACancelledSendCostsNothing) {
  queue.remove(*push(1));
  const Send* kept = push(1);
  queue.grant(1);
  EXPECT_EQ(queue.next().send, kept);
}

/// It starts with the whole window granted.
class Matching : public testing::Test {
 protected:
  static constexpr bool partial = false;

  void SetUp() override { ASSERT_EQ(plan(), (Plan{{Flow::credit, window_bytes}})); }

  Plan plan(std::size_t leftovers = 0) {
    Plan actions;
    matcher.plan(leftovers, actions);
    return actions;
  }
  Arrival& header(Tag tag, std::size_t cost, bool whole = true) {
    return arrivals_.emplace_back(Arrival{{}, 0, tag, cost, whole});
  }
  Arrival& arrive(Tag tag, std::size_t cost = 1, bool whole = true) {
    Arrival& arrival = header(tag, cost, whole);
    EXPECT_TRUE(matcher.arrive(arrival, 0));
    return arrival;
  }
  Receive& wait_for(std::optional<Tag> tag) {
    Receive& receive = receives_.emplace_back(Receive{{}, tag});
    matcher.wait(receive);
    return receive;
  }
  Arrival& match(Arrival& arrival) {
    matcher.match(arrival, receives_.emplace_back());
    return arrival;
  }

  Matcher matcher{window_bytes};

 private:
  std::deque<Arrival> arrivals_;
  std::deque<Receive> receives_;
};

TEST_F(Matching, TheOldestOfEachSideMatches) {
  Arrival& first = arrive(1);
  Arrival& second = arrive(2);
  arrive(2);
  EXPECT_EQ(matcher.first_queued_for(2), &second);
  EXPECT_EQ(matcher.first_queued_for(any_tag), &first);
  EXPECT_EQ(matcher.first_queued_for(3), nullptr);

  Receive& exact = wait_for(3);
  Receive& any = wait_for(any_tag);
  wait_for(4);
  EXPECT_EQ(matcher.first_waiting_for(3), &exact);
  EXPECT_EQ(matcher.first_waiting_for(4), &any);
}

TEST_F(Matching, CreditComesBackInBatchesAsMessagesAreTaken) {
  Arrival& first = arrive(1, 600);
  Arrival& second = arrive(1, 600);
  EXPECT_EQ(plan(), Plan{});
  match(first);
  EXPECT_EQ(plan(), Plan{});
  matcher.remove_queued(second);
  EXPECT_EQ(plan(), (Plan{{Flow::credit, 1200}}));
}

TEST_F(Matching, LeftoversOfEarlierSessionsCountAgainstTheWindow) {
  match(arrive(1, window_bytes));
  EXPECT_EQ(plan(window_bytes), Plan{});
  EXPECT_EQ(plan(1000), (Plan{{Flow::credit, 3000}}));
  EXPECT_EQ(plan(), (Plan{{Flow::credit, 1000}}));
}

TEST_F(Matching, AMessageWithNeitherCreditNorWantIsRefused) {
  arrive(1, 10 * window_bytes);
  EXPECT_FALSE(matcher.arrive(header(1, 1), 0));
  EXPECT_FALSE(matcher.arrive(header(1, 1), 1));
  EXPECT_EQ(matcher.queued().size(), 1U);
}

TEST_F(Matching, AReceiveAsksOnceAndOnlyWhenOtherTagsFillTheWindow) {
  wait_for(2);
  arrive(1, window_bytes - 1);
  EXPECT_EQ(plan(), Plan{});
  arrive(1, 1);
  EXPECT_EQ(plan(), (Plan{{Flow::want, 1, 2}}));
  EXPECT_EQ(plan(), Plan{});
  EXPECT_TRUE(matcher.arrive(header(2, 1), 1));
  EXPECT_FALSE(matcher.arrive(header(2, 1), 1));
}

TEST_F(Matching, ACancelledReceiveWithdrawsItsWantButAMessageOnItsWayIsTaken) {
  arrive(1, window_bytes);
  Receive& receive = wait_for(2);
  plan();
  matcher.stop_waiting(receive);
  EXPECT_EQ(plan(), (Plan{{Flow::unwant, 1}}));
  EXPECT_TRUE(matcher.arrive(header(2, 1), 1));
}

TEST_F(Matching, AReceiveAsksAgainIfAnEarlierOneTookItsMessage) {
  arrive(1, window_bytes);
  Receive& earlier = wait_for(2);
  wait_for(2);
  EXPECT_EQ(plan(), (Plan{{Flow::want, 1, 2}, {Flow::want, 2, 2}}));
  Arrival& arrival = header(2, 1);
  ASSERT_TRUE(matcher.arrive(arrival, 2));
  matcher.stop_waiting(earlier);
  matcher.match(arrival, earlier);
  EXPECT_EQ(plan(), (Plan{{Flow::unwant, 1}, {Flow::want, 3, 2}}));
}

TEST_F(Matching, ASmallMessageWaitsForALargeOneOfItsTagAlone) {
  Arrival& large = match(arrive(1, 1, partial));
  Arrival& other_tag = match(arrive(2));
  Arrival& small = match(arrive(1));
  EXPECT_TRUE(matcher.in_turn(other_tag));
  EXPECT_FALSE(matcher.in_turn(small));
  EXPECT_FALSE(matcher.in_turn(arrive(1)));
  EXPECT_EQ(matcher.successor(large), &small);
  matcher.finish(large);
  EXPECT_TRUE(matcher.in_turn(small));
}

TEST_F(Matching, MessagesThatArePutBackRegainTheirPlacesAndTheirCost) {
  Arrival& first = match(arrive(1, 100));
  Arrival& second = match(arrive(1, 20));
  arrive(1, 3);
  matcher.finish(first);
  matcher.finish(second);
  matcher.put_back(first);
  matcher.put_back(second);
  EXPECT_EQ(sequences(matcher.queued()), (Sequences{1, 2, 3}));
  EXPECT_EQ(matcher.queued_cost(), 123U);
}

TEST_F(Matching, MessagesCompleteInHeaderOrderHoweverTheyWereMatched) {
  Arrival& first = match(arrive(1));
  Arrival& second = match(arrive(1));
  Arrival& third = match(arrive(1));
  matcher.finish(second);
  matcher.put_back(second);
  match(second);
  EXPECT_EQ(matcher.successor(first), &second);
  EXPECT_EQ(matcher.successor(second), &third);
  matcher.finish(first);
  EXPECT_FALSE(matcher.in_turn(third));
}

TEST_F(Matching, ALossCutsEachTagToAPrefix) {
  match(arrive(1));
  match(arrive(1, 1, partial));
  match(arrive(1));
  arrive(2);
  arrive(1);
  arrive(2, 1, partial);
  arrive(3);
  arrive(2);
  List<Arrival> lost;
  matcher.cut(lost);
  EXPECT_EQ(sequences(matcher.matched()), (Sequences{1}));
  EXPECT_EQ(sequences(matcher.queued()), (Sequences{4, 7}));
  EXPECT_EQ(sequences(lost), (Sequences{2, 3, 5, 6, 8}));
  EXPECT_EQ(matcher.queued_cost(), 2U);

  // The same holds for a message that the program had at the time, and puts back later.
  EXPECT_FALSE(matcher.is_cut_off(1, 1));
  EXPECT_TRUE(matcher.is_cut_off(1, 9));
  EXPECT_FALSE(matcher.is_cut_off(3, 9));
}

/// A SendQueue and a Matcher with a delay line in each direction, under a seeded schedule.
class PairModel {
 public:
  explicit PairModel(unsigned seed) : random_(seed) {}

  void random_step() {
    const std::size_t choice = below(16);
    if (choice < 4) return post_send(below(tags));
    if (choice < 7) return write_header();
    if (choice < 10) return read_header();
    if (choice < 13) return read_flow();
    if (choice < 15) return post_receive(below(8) == 0 ? any_tag : below(tags));
    if (Receive* receive = matcher_.waiting().first()) matcher_.stop_waiting(*receive);
    answer();
  }

  /// Once all frames are through, no receive may still wait for a message that has been sent.
  void expect_no_stall() {
    do {
      read_flow();
      read_header();
      write_header();
    } while (!flow_.empty() || !headers_.empty());
    queue_.queued().for_each(
        [&](const Send& send) { EXPECT_EQ(matcher_.first_waiting_for(send.tag), nullptr); });
  }

  /// Takes the tags one after the other, so that the later ones clog the window meanwhile.
  void expect_all_to_arrive() {
    for (Tag tag = 0; tag < tags; ++tag) {
      for (std::size_t left = sent_[tag] - received_[tag]; left > 0; --left) post_receive(tag);
      expect_no_stall();
      EXPECT_EQ(received_[tag], sent_[tag]);
    }
    EXPECT_EQ(matcher_.queued_cost(), 0U);
    EXPECT_FALSE(queue_.blocked());
  }

  [[nodiscard]] std::size_t wants_used() const { return wants_used_; }

 private:
  static constexpr Tag tags = 4;
  static constexpr std::size_t max_cost = window_bytes + 1000;

  struct Letter : Send, Arrival {
    std::size_t number = 0;
    std::uint64_t want = 0;
  };

  std::size_t below(std::size_t limit) { return random_() % limit; }

  void post_send(Tag tag) {
    const std::size_t cost = below(20) == 0 ? max_cost : message_overhead + below(500);
    queue_.push(letters_.emplace_back(Letter{{{}, tag, cost}, {{}, 0, tag, cost}, sent_[tag]++}));
  }

  void write_header() {
    const SendQueue::Turn turn = queue_.next();
    if (turn.send == nullptr) return;
    headers_.emplace_back(static_cast<Letter*>(turn.send))->want = turn.want;
  }

  void read_header() {
    if (headers_.empty()) return;
    Letter& letter = *headers_.front();
    headers_.pop_front();
    ASSERT_TRUE(matcher_.arrive(letter, letter.want));
    wants_used_ += letter.want != 0 ? 1 : 0;
    if (Receive* receive = matcher_.first_waiting_for(letter.Arrival::tag)) {
      matcher_.stop_waiting(*receive);
      deliver(letter, *receive);
    }
    answer();

    // Beyond the window there is one overshoot, and what cancelled receives had asked for.
    std::size_t unasked = 0;
    matcher_.queued().for_each([&](const Arrival& arrival) {
      unasked += static_cast<const Letter&>(arrival).want == 0 ? arrival.cost : 0;
    });
    EXPECT_LT(unasked, window_bytes + max_cost);
  }

  void read_flow() {
    if (flow_.empty()) return;
    const FlowAction action = flow_.front();
    flow_.erase(flow_.begin());
    if (action.kind == Flow::credit) queue_.grant(static_cast<std::uint32_t>(action.value));
    if (action.kind == Flow::want) queue_.want(action.value, action.tag);
    if (action.kind == Flow::unwant) queue_.unwant(action.value);
  }

  void post_receive(std::optional<Tag> tag) {
    Receive& receive = receives_.emplace_back(Receive{{}, tag});
    if (Arrival* arrival = matcher_.first_queued_for(tag)) {
      deliver(static_cast<Letter&>(*arrival), receive);
    } else {
      matcher_.wait(receive);
    }
    answer();
  }

  void deliver(Letter& letter, Receive& receive) {
    matcher_.match(letter, receive);
    EXPECT_TRUE(matcher_.in_turn(letter));
    matcher_.finish(letter);
    EXPECT_EQ(letter.number, received_[letter.Arrival::tag]++);
  }

  void answer() { matcher_.plan(0, flow_); }

  std::mt19937 random_;
  SendQueue queue_;
  Matcher matcher_{window_bytes};
  std::deque<Letter> letters_;
  std::deque<Receive> receives_;
  std::deque<Letter*> headers_;
  Plan flow_;
  std::map<Tag, std::size_t> sent_;
  std::map<Tag, std::size_t> received_;
  std::size_t wants_used_ = 0;
};

TEST(FlowModel, KeepsOrderPerTagInBoundedMemoryAndNeverStalls) {
  std::size_t wants_used = 0;
  for (unsigned seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    PairModel model(seed);
    for (int phase = 0; phase < 4; ++phase) {
      for (int step = 0; step < 200; ++step) model.random_step();
      model.expect_no_stall();
    }
    model.expect_all_to_arrive();
    wants_used += model.wants_used();
  }
  EXPECT_GT(wants_used, 1000U) << "the schedules hardly ever filled the window";
}

}  // namespace
}  // namespace manyworld::detail
