// A packet that is lost many times in a row does not cost its world.
#include <filesystem>
#include <fstream>
#include <sstream>

#include "network/two_hosts.hpp"

namespace manyworld::test {
namespace {

class LostPackets : public TwoHosts {
 protected:
  /// How often a retransmission timer has run out on `host`.
  std::uint64_t retry_count(int host) {
    const auto visit = link().visit(host);
    std::ifstream file("/proc/thread-self/net/netstat");
    std::string names;
    std::string values;
    std::getline(file, names);
    std::getline(file, values);
    std::istringstream name_words(names);
    std::istringstream value_words(values);
    for (std::string name, value; name_words >> name && value_words >> value;) {
      if (name == "TCPTimeouts") return std::stoull(value);
    }
    give_up("the kernel does not count its retries");
  }
};

TEST_F(LostPackets, SevenRetriesFitIntoTheWatchdogsPatience) {
  if (!std::filesystem::exists("/proc/sys/net/ipv4/tcp_rto_max_ms")) {
    GTEST_SKIP() << "it needs Linux 6.15";
  }
  connect({.round_trip = 2ms, .megabits_per_second = 10});
  WorldOptions watched = options();
  // With waits that double, the seventh retry comes after 25 s.
  watched.timeout = 14s;
  watched.transfer_timeout = 14s;
  const auto [receiver, sender] = form_pair(watched);

  const std::uint64_t before = retry_count(1);
  link().hold_data_from(1);
  // With fewer than four packets under way, the waits would not double.
  Work<void> send = sender.send(numbered(1, 32 * kib), 0);
  until([&] { return retry_count(1) >= before + 7 || !losses().empty(); });
  link().release_data_from(1);

  ASSERT_EQ(losses(), "");
  EXPECT_EQ(number_in(receiver.recv(1)), 1);
  finish(send);
}

}  // namespace
}  // namespace manyworld::test
