// The HTTP endpoint by itself: its pages, bad and slow clients, and how it treats its program.
#include "http_endpoint.hpp"

#include <netinet/in.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <future>
#include <list>
#include <random>

#include "http_client.hpp"
#include "support/fixture.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

using namespace std::string_literals;
using serving::HttpEndpoint;

HttpEndpoint::Pages pages_with(std::string metrics, std::string not_ready = {}) {
  return {[metrics = std::move(metrics)] { return metrics; },
          [not_ready = std::move(not_ready)] { return not_ready; }};
}

class Http : public ::testing::Test {
 protected:
  void serve(HttpEndpoint::Pages pages) { endpoint.emplace(port.address(), std::move(pages)); }
  void SetUp() override { serve(pages_with("a 1\n")); }

  Port port;
  const std::string address = port.address();
  std::optional<HttpEndpoint> endpoint;
};

TEST_F(Http, ServesItsThreePages) {
  const HttpReply metrics = http_get(address, "/metrics?name=ignored");
  EXPECT_EQ(metrics.status, 200);
  EXPECT_EQ(metrics.body, "a 1\n");
  EXPECT_TRUE(contains(metrics.header, "Content-Type: text/plain; version=0.0.4"));
  EXPECT_EQ(http_get(address, "/readyz").status, 200);
  EXPECT_EQ(http_get(address, "http://localhost/livez").status, 200);
  EXPECT_EQ(reply_on(send_to(address, "GET /livez HTTP/1.0\r\n\r\n")).status, 200);
  EXPECT_EQ(http_get(address, "/").status, 404);
  EXPECT_EQ(reply_on(send_to(address, request_for("/metrics", "POST"))).status, 405);

  const HttpReply head = reply_on(send_to(address, request_for("/metrics", "HEAD")));
  EXPECT_EQ(head.header, metrics.header);
  EXPECT_EQ(head.body, "");
}

TEST_F(Http, GivesTheReasonForNotBeingReadyAsPlainText) {
  serve(pages_with("", "<b>stage 1</b>"));
  const HttpReply reply = http_get(address, "/readyz");
  EXPECT_EQ(reply.status, 503);
  EXPECT_EQ(reply.body, "<b>stage 1</b>\n");
  EXPECT_TRUE(contains(reply.header, "text/plain"));
  EXPECT_TRUE(contains(reply.header, "nosniff"));
  EXPECT_EQ(http_get(address, "/livez").status, 200);
}

TEST_F(Http, APageThatThrowsIsA500) {
  serve({[]() -> std::string { throw std::bad_alloc(); }, [] { return ""; }});
  EXPECT_EQ(http_get(address, "/metrics").status, 500);
  EXPECT_EQ(http_get(address, "/readyz").status, 200);
}

TEST_F(Http, MalformedRequestsGetA400) {
  const std::string start = "GET /livez HTTP/1.1\r\nHost: a\r\n";
  for (const std::string& request : {
           "nonsense\r\n\r\n"s,
           "\x16\x03\x01\x02\0\x01\0\x01\xfc\x03\x03"s,
           "GET /livez\r\n\r\n"s,
           "GET /livez HTTP/7.3\r\n\r\n"s,
           "GET /livez HTTP/1.1\r\n\r\n"s,
           "GET /li\0vez HTTP/1.0\r\n\r\n"s,
           "GET livez HTTP/1.0\r\n\r\n"s,
           request_for("/" + std::string(20'000, 'a')),
           start + "no colon\r\n\r\n",
           start + "Content-Length: -1\r\n\r\n",
           start + "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
           start + "Endless: " + std::string(30'000, 'a'),
       }) {
    const HttpReply reply = reply_on(send_to(address, request));
    EXPECT_EQ(reply.status, 400) << request.substr(0, 80);
    EXPECT_TRUE(contains(reply.body, "malformed request: "));
  }
  const Socket cut_short = send_to(address, start);
  shutdown(cut_short.descriptor(), SHUT_WR);
  EXPECT_EQ(reply_on(cut_short).status, 400);
}

TEST_F(Http, EveryDamagedRequestGetsAnAnswer) {
  std::mt19937 random(1);
  for (int i = 0; i < 500; ++i) {
    std::string request =
        "GET /livez HTTP/1.1\r\nHost: a\r\nContent-Length: 0\r\nA: b\r\n c\r\n\r\n";
    for (int changes = 1 + i % 3; changes != 0; --changes) {
      request[random() % request.size()] = static_cast<char>(random());
    }
    const Socket socket = send_to(address, request);
    shutdown(socket.descriptor(), SHUT_WR);
    const int status = reply_on(socket).status;
    ASSERT_TRUE(status == 200 || status == 400 || status == 404 || status == 405) << request;
  }
}

TEST_F(Http, TakesARequestAByteAtATime) {
  const Socket slow = send_to(address, "");
  for (const char byte : request_for("/metrics")) {
    slow.write_some({&byte, 1});
    ASSERT_EQ(http_get(address, "/livez").status, 200);
  }
  EXPECT_EQ(reply_on(slow).body, "a 1\n");
}

TEST_F(Http, StalledClientsHoldUpNothingAndTakeFewDescriptors) {
  const std::string page(8 << 20, 'x');
  serve(pages_with(page));
  const std::size_t before = open_descriptors().size();
  std::list<Socket> stalled;
  for (int i = 0; i < 300; ++i) stalled.push_back(send_to(address, i % 2 == 0 ? "" : "GET /li"));
  stalled.push_back(send_to(address, request_for("/metrics")));
  stalled.push_back(send_to(address, request_for("/metrics")));

  EXPECT_EQ(http_get(address, "/readyz").status, 200);
  EXPECT_LE(open_descriptors().size(), before + stalled.size() + 64);
  EXPECT_EQ(reply_on(stalled.back()).body.size(), page.size());
  endpoint->close();
  EXPECT_EQ(open_descriptors().size(), before + stalled.size() - 1);
}

TEST_F(Http, LeavesTheProgramsSignalsAlone) {
  struct sigaction action {};
  sigaction(SIGPIPE, nullptr, &action);
  const auto before = action.sa_handler;
  serve({[] { return std::string(8 << 20, 'x'); },
         [] {
           sigset_t blocked;
           pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
           return sigismember(&blocked, SIGTERM) == 1 ? "" : "SIGTERM could run here";
         }});
  for (int i = 0; i < 5; ++i) send_to(address, request_for("/metrics"));  // Each hangs up.
  EXPECT_EQ(http_get(address, "/readyz").body, "ok\n");
  sigaction(SIGPIPE, nullptr, &action);
  EXPECT_EQ(action.sa_handler, before);
}

TEST_F(Http, AnswersOnceThereAreDescriptorsAgain) {
  const Socket socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  {
    const DescriptorLimit none(static_cast<std::size_t>(socket.descriptor()));
    const sockaddr_in server{AF_INET, htons(port.number()), {htonl(INADDR_LOOPBACK)}, {}};
    ASSERT_EQ(
        connect(socket.descriptor(), reinterpret_cast<const sockaddr*>(&server), sizeof server), 0);
    socket.write_some(request_for("/livez"));
    EXPECT_LT(cpu_share_over(4 * moment), 0.5);
  }
  EXPECT_EQ(reply_on(socket).status, 200);
}

TEST_F(Http, RefusesBadAndBusyAddresses) {
  const auto error_for = [](const std::string& text) {
    return thrown_by([&] { const HttpEndpoint other(text, pages_with("")); });
  };
  for (const char* bad : {"127.0.0.1", "9090", ":9090", "127.0.0.1:70000", "http://127.0.0.1:1"}) {
    EXPECT_EQ(error_for(bad).code, Errc::invalid_argument) << bad;
    EXPECT_TRUE(contains(error_for(bad).cause, "http \""s + bad));
  }
  EXPECT_EQ(error_for(address).code, Errc::address_in_use);
}

TEST_F(Http, ListensOnAFreePortAndOnIpv6) {
  const HttpEndpoint any("127.0.0.1:0", pages_with("b 2\n"));
  EXPECT_EQ(http_get(any.address(), "/metrics").body, "b 2\n");
  if (!has_ipv6()) GTEST_SKIP() << "this machine has no ::1";

  const HttpEndpoint six("[::1]:0", pages_with("c 3\n"));
  EXPECT_TRUE(six.address().starts_with("[::1]:"));
  const Socket socket(::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in6 server{AF_INET6, htons(port_in(six.address())), 0, in6addr_loopback, 0};
  ASSERT_EQ(connect(socket.descriptor(), reinterpret_cast<const sockaddr*>(&server), sizeof server),
            0);
  socket.write_some(request_for("/metrics"));
  EXPECT_EQ(reply_on(socket).body, "c 3\n");
}

TEST_F(Http, ClosesFromManyThreadsAndWaitsForThePageInHand) {
  const Latch latch;
  std::atomic<bool> made{false};
  serve({[&] {
           latch.pass();
           endpoint->close();
           made = true;
           return "";
         },
         [] { return ""; }});
  const Socket client = send_to(address, request_for("/metrics"));
  latch.await_arrival();
  const auto close = [&] {
    endpoint->close();
    return made && !Socket::dial(port.number());
  };
  auto first = std::async(std::launch::async, close);
  auto second = std::async(std::launch::async, close);
  EXPECT_EQ(first.wait_for(moment), std::future_status::timeout);
  latch.open();
  EXPECT_TRUE(first.get());
  EXPECT_TRUE(second.get());
}

TEST_F(Http, MayBeDestroyedByItsOwnPage) {
  std::atomic<bool> built{false};
  serve({[&] {
           until([&] { return built.load(); });
           endpoint.reset();
           built = false;
           return "last\n";
         },
         [] { return ""; }});
  built = true;
  EXPECT_EQ(http_get(address, "/metrics").body, "last\n");
  until([&] { return !built && !Socket::dial(port.number()); });
}

TEST_F(Http, AForkedChildNeitherHoldsThePortNorClosesIt) {
  const std::vector<int> descriptors = open_descriptors();
  const pid_t child = fork();
  if (child == 0) {
    for (const int descriptor : descriptors) {
      int listens = 0;
      socklen_t size = sizeof listens;
      getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
      if (listens != 0) _exit(1);
    }
    endpoint->close();
    endpoint.reset();
    _exit(0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(http_get(address, "/livez").status, 200);
}

}  // namespace
}  // namespace manyworld::test
