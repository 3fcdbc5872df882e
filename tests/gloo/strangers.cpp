// Enters the private network before any thread starts, so that workers and children are in it too.
#include "strangers.hpp"

#include <arpa/inet.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>

#include <cstring>

namespace manyworld::test {
namespace {

bool enter_private_network() {
  if (::unshare(CLONE_NEWNET) != 0) return false;
  const Socket control(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  ifreq up{};
  std::string_view("lo").copy(up.ifr_name, IFNAMSIZ);
  up.ifr_flags = IFF_UP;
  sockaddr_in address{};
  address.sin_family = AF_INET;
  ::inet_pton(AF_INET, outward_host.c_str(), &address.sin_addr);
  ifreq alias{};
  std::string_view("lo:1").copy(alias.ifr_name, IFNAMSIZ);
  std::memcpy(&alias.ifr_addr, &address, sizeof address);
  return ::ioctl(control.descriptor(), SIOCSIFFLAGS, &up) == 0 &&
         ::ioctl(control.descriptor(), SIOCSIFADDR, &alias) == 0;
}

}  // namespace

void PrivateNetworkTest::SetUp() {
  static const bool entered = enter_private_network();
  if (!entered) GTEST_SKIP() << "this process may not make a network namespace";
}

std::vector<Socket> send_strangers(int port) {
  constexpr int crowd = 100;
  const auto call = [&](std::string_view words) {
    Socket socket = Socket::dial(port);
    if (!socket) give_up("the port is closed");
    socket.write_some(words);
    return socket;
  };
  std::vector<Socket> open;
  for (const std::string& words :
       {std::string(), std::string("GET"), std::string(16, '\0'), std::string(4096, '\1')}) {
    call(words).reset();
    call(words);
    open.push_back(call(words));
  }
  for (int i = 0; i < crowd; ++i) open.push_back(call({}));
  return open;
}

}  // namespace manyworld::test
