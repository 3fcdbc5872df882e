// Asks the kernel for a fresh directory and a free port.
#include "process/scratch.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <optional>

namespace manyworld::tools {
namespace {

/// 0, or the errno of binding there. Nothing if `ip` is not an IP address.
std::optional<int> try_to_bind(const std::string& ip, int port) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (::getaddrinfo(ip.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  const Descriptor probe(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  // As a host does, so that the last run's closed connections are not in the way.
  const int on = 1;
  ::setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  return ::bind(probe.get(), found->ai_addr, found->ai_addrlen) == 0 ? 0 : errno;
}

}  // namespace

TemporaryDirectory::TemporaryDirectory()
    : path_(std::filesystem::absolute(std::filesystem::temp_directory_path()) /
            "manyworld-XXXXXX") {
  if (::mkdtemp(path_.data()) == nullptr) fail(errno, "cannot make the directory " + path_);
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

bool TemporaryDirectory::empty() const { return std::filesystem::is_empty(path_); }

Port::Port() {
  // The wildcard of both families keeps the port for every address that a host may listen on.
  for (const int family : {AF_INET6, AF_INET}) {
    holder_ = Descriptor(::socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int off = 0;
    if (family == AF_INET6)
      ::setsockopt(holder_.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    // With a wildcard, a sockaddr_in is a prefix of this.
    sockaddr_in6 local{};
    local.sin6_family = static_cast<sa_family_t>(family);
    socklen_t size = sizeof local;
    auto* const address = reinterpret_cast<sockaddr*>(&local);
    // SO_REUSEADDR comes last: with it, the kernel may pick a port that another holder has.
    const int on = 1;
    if (::bind(holder_.get(), address, size) == 0 &&
        ::getsockname(holder_.get(), address, &size) == 0 &&
        ::setsockopt(holder_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0) {
      number_ = ntohs(local.sin6_port);
      return;
    }
  }
  fail(errno, "cannot find a free port");
}

bool port_is_taken(const std::string& host, int port) {
  const auto taken = [port](const char* ip) { return try_to_bind(ip, port) == EADDRINUSE; };
  if (host == "localhost") return taken("127.0.0.1") || taken("::1");
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  const std::optional<int> error =
      try_to_bind(bracketed ? host.substr(1, host.size() - 2) : host, port);
  if (error && *error != EADDRNOTAVAIL) return *error == EADDRINUSE;
  return taken("0.0.0.0") || taken("::");
}

std::string Port::address(std::string_view host) const {
  return std::string(host) + ":" + std::to_string(number_);
}

}  // namespace manyworld::tools
