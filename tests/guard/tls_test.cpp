// TlsSession between two strings, and the Pacer of its handshakes.
#include "link/tls.hpp"

#include <gtest/gtest.h>

#include <future>

#include "link/pacer.hpp"

namespace manyworld::detail {
namespace {

struct End {
  explicit End(TlsSession::Side side)
      : tls(side, tls_key_from("a secret"), [this](Bytes into) {
          const std::size_t count = arrived.copy(reinterpret_cast<char*>(into.data()), into.size());
          arrived.erase(0, count);
          return count;
        }) {}

  /// Returns the number of bytes on the wire.
  std::size_t say(std::string_view text, End& to) {
    const std::size_t before = to.arrived.size();
    tls.encrypt(std::as_bytes(std::span(text)), to.arrived);
    return to.arrived.size() - before;
  }

  std::string hear() {
    std::string text(100, '\0');
    text.resize(tls.decrypt(std::as_writable_bytes(std::span(text))));
    return text;
  }

  std::string arrived;
  TlsSession tls;
};

TEST(Tls, TheDialerOffersAFreshX25519Key) {
  const auto offered_key = [] {
    std::string first_step;
    End(TlsSession::Side::dialer).tls.shake_hands(first_step);
    const std::string_view group_and_length("\0\x1d\0\x20", 4);
    const std::size_t start = first_step.find(group_and_length);
    return start == std::string::npos ? "" : first_step.substr(start + group_and_length.size(), 32);
  };
  EXPECT_EQ(offered_key().size(), 32U);
  EXPECT_NE(offered_key(), offered_key());
}

TEST(Tls, TheKeyIsChangedBeforeItWearsOutAndBothDirectionsGoOn) {
  End dialer(TlsSession::Side::dialer);
  End listener(TlsSession::Side::listener);
  for (int step = 0; step < 2; ++step) {
    dialer.tls.shake_hands(listener.arrived);
    listener.tls.shake_hands(dialer.arrived);
  }
  ASSERT_TRUE(dialer.tls.established() && listener.tls.established());
  dialer.say("before", listener);

  // The change comes while half of a record from the other side has been read.
  listener.say("across", dialer);
  const std::string second_half = dialer.arrived.substr(10);
  dialer.arrived.resize(10);
  EXPECT_EQ(dialer.hear(), "");

  // An empty write counts as a record, and is much quicker. It sends nothing but a change of key.
  constexpr std::size_t records_per_key = std::size_t{1} << 23U;
  std::size_t records = 2;
  while (dialer.say("", listener) == 0 && records <= records_per_key) ++records;
  EXPECT_EQ(records, records_per_key);

  dialer.say("after", listener);
  EXPECT_EQ(listener.hear(), "before");
  EXPECT_EQ(listener.hear(), "after");
  dialer.arrived += second_half;
  listener.say("back", dialer);
  EXPECT_EQ(dialer.hear(), "across");
  EXPECT_EQ(dialer.hear(), "back");
  EXPECT_EQ(dialer.say("", listener), 0U);
}

TEST(Pacer, LetsATimerRunAmongTheJobsThatWait) {
  constexpr int jobs = 100;
  int done = 0;
  std::promise<int> done_before_timer;
  std::promise<void> all_done;
  ControlLoop loop([](const std::string& what) { ADD_FAILURE() << what; });
  Timer heartbeat(loop, [&] { done_before_timer.set_value(done); });
  const auto pacer = std::make_shared<Pacer>();
  loop.post([&] {
    for (int i = 0; i < jobs; ++i) {
      pacer->run(loop, Pacer::Step::first, [&] {
        if (++done == 1) heartbeat.arm(Clock::now());
        if (done == jobs) all_done.set_value();
        std::this_thread::sleep_for(std::chrono::microseconds(200));  // A step of a handshake.
      });
    }
  });
  EXPECT_LT(done_before_timer.get_future().get(), jobs);
  all_done.get_future().get();
  loop.stop();
}

TEST(Pacer, EndsHandshakesBeforeItStartsMore) {
  std::string order;
  std::promise<void> all_done;
  ControlLoop loop([](const std::string& what) { ADD_FAILURE() << what; });
  const auto pacer = std::make_shared<Pacer>();
  loop.post([&] {
    for (const char name : {'a', 'b'})
      pacer->run(loop, Pacer::Step::first, [&, name] { order += name; });
    pacer->run(loop, Pacer::Step::first, [&] { all_done.set_value(); });
    for (const char name : {'x', 'y'})
      pacer->run(loop, Pacer::Step::later, [&, name] { order += name; });
  });
  all_done.get_future().get();
  loop.stop();
  EXPECT_EQ(order, "xyab");
}

}  // namespace
}  // namespace manyworld::detail
