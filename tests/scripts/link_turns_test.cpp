// The order in which large sends put their chunks on a link.
#include <gtest/gtest.h>

#include <deque>
#include <string>

#include "protocol/link_turns.hpp"

namespace manyworld::detail {
namespace {

class Turns : public testing::Test {
 protected:
  /// They are named a, b, c and so on.
  void add(std::size_t chunks) {
    SendRequest& send = sends_.emplace_back();
    send.offer = sends_.size();
    send.size.bytes = chunks;
    turns_.add(send);
  }
  /// A last chunk is a capital.
  std::string take(int count) {
    std::string order;
    for (; count > 0 && !turns_.empty(); --count) {
      const SendRequest* finished = turns_.take_turn([&](SendRequest& send) {
        send.cursor.advance(1);
        order += static_cast<char>('a' + send.offer - 1);
      });
      if (finished != nullptr) order.back() += 'A' - 'a';
    }
    return order;
  }

 private:
  std::deque<SendRequest> sends_;
  LinkTurns turns_;
};

TEST_F(Turns, AShortMessagePassesLongOnes) {
  add(100);
  add(100);
  EXPECT_EQ(take(2), "aa");
  add(2);
  EXPECT_EQ(take(6), "acaCaa");
}

TEST_F(Turns, MessagesOfOneSizeGoOneAfterTheOther) {
  for (int i = 0; i < 3; ++i) add(3);
  EXPECT_EQ(take(99), "aaAbbBccC");
}

TEST_F(Turns, ShortMessagesNeverShutALongOneOut) {
  add(3);
  for (int i = 0; i < 5; ++i) add(1);
  EXPECT_EQ(take(6), "aBaACD");
}

}  // namespace
}  // namespace manyworld::detail
