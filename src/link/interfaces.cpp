// This machine's own addresses, from its network interfaces and never from its host name.
#include "link/interfaces.hpp"

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <limits>
#include <memory>
#include <tuple>

#include "core/environment.hpp"
#include "core/process.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

struct Interface {
  std::string name;
  Endpoint address;
};

std::string default_route_interface() {
  std::ifstream table("/proc/thread-self/net/route");
  std::string name;
  std::string destination;
  while (table >> name >> destination) {
    if (destination == "00000000") return name;
    table.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return {};
}

/// One entry per address, likeliest first.
std::vector<Interface> interfaces() {
  ifaddrs* first = nullptr;
  require_system(getifaddrs(&first) == 0, "cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Interface> all;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr != nullptr ? each->ifa_addr->sa_family : AF_UNSPEC;
    if ((family != AF_INET && family != AF_INET6) || (each->ifa_flags & IFF_UP) == 0) continue;
    const Endpoint address(each->ifa_addr,
                           family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
    // A link-local address means nothing on another machine.
    if (!address.host().starts_with("fe80:")) all.push_back({each->ifa_name, address});
  }
  std::ranges::stable_sort(all, {}, [main = default_route_interface()](const Interface& each) {
    return std::tuple(each.address.is_loopback(), each.name != main,
                      each.address.family() != AF_INET);
  });
  return all;
}

}  // namespace

Endpoint interface_address(std::string_view names) {
  const std::vector<Interface> all = interfaces();
  for (const std::string_view name : split(names, ',')) {
    const auto found = std::ranges::find(all, unquoted(name), &Interface::name);
    if (found != all.end()) return found->address;
  }
  std::string known;
  for (const Interface& each : all) {
    known += cat(known.empty() ? "" : ", ", each.name, " (", each.address.host(), ")");
  }
  throw_error(Errc::invalid_argument, "network_interface (GLOO_SOCKET_IFNAME) is ", quoted(names),
              ", and no such interface is up with an address; this machine has ", printable(known));
}

std::vector<Endpoint> addresses_under(const Endpoint& wildcard) {
  std::vector<Endpoint> result;
  for (const Interface& each : interfaces()) {
    const Endpoint address = each.address.with_port(wildcard.port());
    if (wildcard.covers(address)) result.push_back(address);
  }
  return result;
}

// A tenth of the cost of listing the interfaces.
bool is_gone(const Endpoint& endpoint) {
  if (endpoint.is_loopback()) return false;
  const Endpoint any_port = endpoint.with_port(0);
  const Fd fd = Fd::open([&] { return socket(endpoint.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0); });
  return fd && bind(fd.get(), any_port.data(), any_port.size()) != 0 && errno == EADDRNOTAVAIL;
}

}  // namespace manyworld::detail
