// Makes, enters and sets up network namespaces with system calls.
#include "chaos/network_namespace.hpp"

#include <arpa/inet.h>
#include <fcntl.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <future>
#include <system_error>

namespace manyworld::tools {
namespace {

/// Like all of /proc/sys/net, it belongs to the namespace of the thread that opens it.
constexpr const char* congestion_control_file = "/proc/sys/net/ipv4/tcp_congestion_control";

Descriptor open_own_namespace() {
  Descriptor own(::open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC));
  if (!own.is_open()) fail(errno, "cannot open this thread's network namespace");
  return own;
}

void set_default_congestion_control(const std::string& name) {
  const Descriptor file(::open(congestion_control_file, O_WRONLY | O_CLOEXEC));
  if (file.is_open() && ::write(file.get(), name.data(), name.size()) >= 0) return;
  const int error = errno;
  fail(error, "cannot use the congestion control " + name +
                  "; a namespace takes those in net.ipv4.tcp_allowed_congestion_control");
}

void configure(const std::string& interface, unsigned long command, ifreq request) {
  interface.copy(request.ifr_name, IFNAMSIZ - 1);
  const Descriptor socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (socket.is_open() && ::ioctl(socket.get(), command, &request) == 0) return;
  const int error = errno;
  fail(error, "cannot set up the interface " + interface);
}

ifreq request_with(const std::string& address) {
  sockaddr_in parsed{};
  parsed.sin_family = AF_INET;
  if (::inet_pton(AF_INET, address.c_str(), &parsed.sin_addr) != 1) {
    fail(EINVAL, address + " is not an IPv4 address");
  }
  ifreq request{};
  std::memcpy(&request.ifr_addr, &parsed, sizeof parsed);
  return request;
}

}  // namespace

NetworkNamespace::Visit::Visit(const NetworkNamespace& visited) : origin_(open_own_namespace()) {
  if (::setns(visited.handle_.get(), CLONE_NEWNET) != 0) {
    fail(errno, "cannot enter a network namespace");
  }
}

NetworkNamespace::Visit::~Visit() {
  // To go on would send later traffic to the wrong place.
  if (::setns(origin_.get(), CLONE_NEWNET) != 0) std::abort();
}

std::optional<std::string> NetworkNamespace::why_unavailable() {
  try {
    const NetworkNamespace trial;
    const Visit visit(trial);
    return std::nullopt;
  } catch (const std::system_error& error) {
    return error.what();
  }
}

NetworkNamespace::NetworkNamespace(const std::string& congestion_control) {
  // On a thread of its own, so that the caller stays where it is whatever fails.
  handle_ = std::async(std::launch::async, [&] {
              if (::unshare(CLONE_NEWNET) != 0) fail(errno, "cannot make a network namespace");
              bring_up("lo");
              if (!congestion_control.empty()) set_default_congestion_control(congestion_control);
              return open_own_namespace();
            }).get();
}

std::string default_congestion_control() {
  std::string name = "unknown";
  std::ifstream(congestion_control_file) >> name;
  return name;
}

void bring_up(const std::string& interface) {
  ifreq request{};
  request.ifr_flags = IFF_UP;
  configure(interface, SIOCSIFFLAGS, request);
}

void set_queue_length(const std::string& interface, int packets) {
  ifreq request{};
  request.ifr_qlen = packets;
  configure(interface, SIOCSIFTXQLEN, request);
}

void set_addresses(const std::string& interface, const std::string& own, const std::string& other) {
  configure(interface, SIOCSIFADDR, request_with(own));
  configure(interface, SIOCSIFDSTADDR, request_with(other));
}

}  // namespace manyworld::tools
