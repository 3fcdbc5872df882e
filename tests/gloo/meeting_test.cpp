// The connection that Gloo is given: who gets it, and what Gloo then does with it.
#include "channel/gloo/meeting.hpp"

#include <gloo/transport/tcp/device.h>
#include <poll.h>
#include <sys/socket.h>

#include <atomic>
#include <future>

#include "channel/gloo/adopted_pair.hpp"
#include "strangers.hpp"

namespace manyworld::test {
namespace {

using detail::Invitation;
using detail::OwnedSocket;

constexpr auto limit = std::chrono::ceil<std::chrono::milliseconds>(patience);

void say(int socket, std::string_view words) {
  ASSERT_EQ(::send(socket, words.data(), words.size(), MSG_NOSIGNAL), std::ssize(words));
}

std::string hear(int socket) {
  pollfd input{socket, POLLIN, 0};
  if (::poll(&input, 1, static_cast<int>(limit.count())) != 1) give_up("nothing came");
  std::string words(64, '\0');
  words.resize(static_cast<std::size_t>(
      std::max<ssize_t>(0, ::recv(socket, words.data(), words.size(), 0))));
  return words;
}

std::string text_of(const Invitation::Secret& secret) { return {secret.data(), secret.size()}; }

std::string failure_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::exception& error) {
    return error.what();
  }
  give_up("it did not throw");
}

class GlooMeeting : public PrivateNetworkTest {
 protected:
  void TearDown() override { stop = true; }

  /// Starts to receive the ranks on loopback, and fills `invitations`.
  void invite(const std::vector<int>& ranks) {
    std::map<int, std::string> hosts;
    for (const int rank : ranks) hosts[rank] = "127.0.0.1";
    guests = std::async(std::launch::async, [this, hosts] {
      const auto note = [this](int rank, const Invitation& invitation) {
        invitations[rank] = invitation;
        ++invited_;
      };
      return detail::receive_guests(hosts, note, aborted);
    });
    until([&] { return invited_ == ranks.size(); });
  }

  OwnedSocket follow(const Invitation& invitation) {
    return detail::follow_invitation(invitation, limit, aborted);
  }

  /// An invitation to a port that the test answers itself.
  Invitation invitation_by_hand() {
    const int port = reserve_port().number();
    door = Socket::listen(port);
    return {"127.0.0.1", static_cast<std::uint16_t>(port), {'k'}, {'a'}};
  }

  Socket next_caller() {
    Socket caller;
    until([&] { return static_cast<bool>(caller = door.accept()); });
    return caller;
  }

  std::atomic<bool> stop = false;
  const detail::Aborted aborted = [this] { return stop.load(); };
  std::map<int, Invitation> invitations;
  Socket door;

 private:
  std::atomic<std::size_t> invited_ = 0;

 protected:
  // Their threads use the members above.
  std::future<std::map<int, OwnedSocket>> guests;
  std::future<OwnedSocket> visit;
};

TEST_F(GlooMeeting, EachGuestGetsItsOwnConnectionAmongStrangers) {
  invite({1, 2});
  const int port = invitations[1].port;
  const std::vector<Socket> before = send_strangers(port);
  const OwnedSocket second = follow(invitations[2]);
  const std::vector<Socket> between = send_strangers(port);
  const OwnedSocket first = follow(invitations[1]);
  say(first.get(), "one");
  say(second.get(), "two");

  const std::map<int, OwnedSocket> sockets = guests.get();
  EXPECT_EQ(hear(sockets.at(1).get()), "one");
  EXPECT_EQ(hear(sockets.at(2).get()), "two");
  EXPECT_FALSE(Socket::dial(port));
  for (const Socket& stranger : before) EXPECT_EQ(hear(stranger.descriptor()), "");
}

TEST_F(GlooMeeting, ASecretWorksOnceAndOnlyIfItIsExact) {
  invite({1, 2});
  const OwnedSocket first = follow(invitations[1]);
  std::string nearly = text_of(invitations[2].knock);
  nearly.back() ^= 1;
  for (const std::string& words :
       {text_of(invitations[1].knock), nearly, text_of(invitations[2].answer)}) {
    const Socket stranger = Socket::dial(invitations[1].port);
    say(stranger.descriptor(), words);
    EXPECT_EQ(hear(stranger.descriptor()), "");
  }
  EXPECT_TRUE(follow(invitations[2]));
}

TEST_F(GlooMeeting, AnAbortEndsTheWaitAndClosesThePort) {
  invite({1});
  const std::vector<Socket> strangers = send_strangers(invitations[1].port);
  stop = true;
  EXPECT_TRUE(contains(failure_of([&] { guests.get(); }), "given up"));
  stop = false;
  EXPECT_TRUE(contains(failure_of([&] { follow(invitations[1]); }), "refused"));
}

TEST_F(GlooMeeting, AGuestThatIsDisplacedDialsAgainAndLeavesWhatFollowsTheAnswer) {
  const Invitation invitation = invitation_by_hand();
  visit = std::async(std::launch::async, [=, this] { return follow(invitation); });
  next_caller().reset();
  next_caller();
  const Socket guest = next_caller();
  EXPECT_EQ(hear(guest.descriptor()), text_of(invitation.knock));
  say(guest.descriptor(), text_of(invitation.answer) + "more");
  EXPECT_EQ(hear(visit.get().get()), "more");
}

TEST_F(GlooMeeting, AStrangerWhoHasTakenThePortIsNotTakenForThePeer) {
  const Invitation invitation = invitation_by_hand();
  visit = std::async(std::launch::async, [=, this] { return follow(invitation); });
  const Socket guest = next_caller();
  say(guest.descriptor(), hear(guest.descriptor()));
  EXPECT_TRUE(contains(failure_of([&] { visit.get(); }), "other than the peer"));
  EXPECT_TRUE(contains(failure_of([&] { detail::follow_invitation(invitation, 20ms, aborted); }),
                       "timed out"));
}

TEST_F(GlooMeeting, AnInvitationThatIsCutShortIsNone) {
  const detail::ByteWriter whole = Invitation{"::1", 7, {'k'}, {'a'}}.encode();
  for (std::size_t size = 0; size <= whole.size(); ++size) {
    detail::ByteReader in(whole.bytes().first(size));
    EXPECT_EQ(Invitation::decode(in).has_value(), size == whole.size());
  }
}

class GlooPair : public GlooMeeting {
 protected:
  void SetUp() override {
    GlooMeeting::SetUp();
    if (IsSkipped()) return;
    device = gloo::transport::tcp::CreateDevice("127.0.0.1");
    context = device->createContext(0, 2);
    invite({1});
    far_end = Socket(follow(invitations[1]).release());
    near_end = std::move(guests.get().at(1));
  }

  std::shared_ptr<gloo::transport::Device> device;
  std::shared_ptr<gloo::transport::Context> context;
  Socket far_end;
  OwnedSocket near_end;
};

TEST_F(GlooPair, AResetBeforeGlooHasTheConnectionIsAnError) {
  far_end.reset();
  pollfd broken{near_end.get(), 0, 0};
  ASSERT_EQ(::poll(&broken, 1, static_cast<int>(limit.count())), 1);
  EXPECT_ANY_THROW(detail::adopt_connection(*device, *context, 1, std::move(near_end)));
}

TEST_F(GlooPair, BytesThatBreakGloosProtocolEndOnlyTheConnection) {
  detail::adopt_connection(*device, *context, 1, std::move(near_end));
  // A payload that nobody has asked for: its size, its kind, its slot, an offset and its length.
  const std::array<std::uint64_t, 7> header{56, 1, 9, 0, 8};
  say(far_end.descriptor(), {reinterpret_cast<const char*>(header.data()), sizeof header});
  until([&] { return far_end.hung_up(); });
  char byte = 0;
  EXPECT_ANY_THROW(context->createUnboundBuffer(&byte, 1)->recv(1, 0));
}

}  // namespace
}  // namespace manyworld::test
