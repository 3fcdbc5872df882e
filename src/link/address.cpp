// Addresses as users write them, and endpoints as sockets take them.
#include "link/address.hpp"

#include <arpa/inet.h>
#include <net/if.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

constexpr auto npos = std::string_view::npos;

template <class T>
T as(const sockaddr_storage& storage) {
  T address{};
  std::memcpy(&address, &storage, sizeof address);
  return address;
}

template <class T>
Endpoint endpoint_of(const T& address) {
  return {reinterpret_cast<const sockaddr*>(&address), sizeof address};
}

bool is_name_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '-' ||
         c == '_' || c == '.';
}

/// What is wrong with `host`, or null.
const char* host_fault(const std::string& host, bool bracketed) {
  if (host.empty()) return "the host is missing";
  if (host.find('\0') != npos) return "it contains a NUL";
  // The kernel would take anything after a colon there for an alias of the interface.
  if (const std::size_t percent = host.find('%');
      percent != npos && !std::ranges::all_of(host.substr(percent + 1), is_name_character)) {
    return "what follows the % is not the name of an interface";
  }
  if (bracketed || host.find(':') != npos) {
    const auto endpoint = host.find(':') != npos ? Endpoint::numeric(host, 0) : std::nullopt;
    return endpoint ? nullptr : "it is not an IPv6 address";
  }
  if (host.find_first_not_of("0123456789.") == npos) {
    return Endpoint::numeric(host, 0) ? nullptr : "it is neither an IPv4 address nor a host name";
  }
  const bool name = host.size() <= 253 && std::all_of(host.begin(), host.end(), is_name_character);
  return name ? nullptr : "the host is not a valid name";
}

}  // namespace

std::string Address::text() const {
  const bool ipv6 = host.find(':') != npos && host.find("://") == npos;
  const std::string name = ipv6 ? cat("[", host, "]") : host;
  return port ? cat(name, ":", *port) : name;
}

Address parse_address(std::string_view text, std::string_view option) {
  const auto refuse = [&](std::string_view fault) {
    throw_error(Errc::invalid_argument, option, " ", quoted(text), " is malformed: ", fault,
                "; write host:port or [ipv6]:port");
  };
  std::string_view host = trimmed(text);
  std::optional<std::string_view> port;
  const bool bracketed = host.starts_with('[');
  if (host.find("://") != npos) refuse("it has a scheme");
  if (bracketed) {
    const std::size_t close = host.find(']');
    if (close == npos) refuse("the ] is missing");
    const std::string_view rest = host.substr(close + 1);
    if (!rest.empty() && rest.front() != ':') refuse("only :port may follow the ]");
    if (!rest.empty()) port = rest.substr(1);
    host = host.substr(1, close - 1);
  } else if (const std::size_t colon = host.find(':'); colon != npos && colon == host.rfind(':')) {
    port = host.substr(colon + 1);
    host = host.substr(0, colon);
  }

  Address address{std::string(host), {}};
  if (const char* fault = host_fault(address.host, bracketed)) refuse(fault);
  if (port) {
    std::uint16_t number = 0;
    const char* const end = port->data() + port->size();
    const auto parsed = std::from_chars(port->data(), end, number);
    if (parsed.ec != std::errc() || parsed.ptr != end) {
      refuse("the port is not a number from 0 to 65535");
    }
    address.port = number;
  }
  return address;
}

Endpoint::Endpoint(const sockaddr* address, socklen_t size) {
  std::memcpy(&storage_, address, std::min<std::size_t>(size, sizeof storage_));
  const auto six = as<sockaddr_in6>(storage_);
  if (family() == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&six.sin6_addr)) {
    sockaddr_in four{};
    four.sin_family = AF_INET;
    four.sin_port = six.sin6_port;
    std::memcpy(&four.sin_addr, &six.sin6_addr.s6_addr[12], sizeof four.sin_addr);
    storage_ = {};
    std::memcpy(&storage_, &four, sizeof four);
  }
}

std::optional<Endpoint> Endpoint::numeric(const std::string& host, std::uint16_t port) {
  sockaddr_in four{};
  four.sin_family = AF_INET;
  if (inet_pton(AF_INET, host.c_str(), &four.sin_addr) == 1) {
    return endpoint_of(four).with_port(port);
  }
  sockaddr_in6 six{};
  six.sin6_family = AF_INET6;
  const std::size_t percent = host.find('%');
  if (inet_pton(AF_INET6, host.substr(0, percent).c_str(), &six.sin6_addr) != 1) return {};
  if (percent != npos) {
    six.sin6_scope_id = if_nametoindex(host.substr(percent + 1).c_str());
    if (six.sin6_scope_id == 0) return {};
  }
  return endpoint_of(six).with_port(port);
}

Endpoint Endpoint::local_of(int fd) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size);
  return endpoint_of(address);
}

Endpoint Endpoint::remote_of(int fd) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  getpeername(fd, reinterpret_cast<sockaddr*>(&address), &size);
  return endpoint_of(address);
}

const sockaddr* Endpoint::data() const noexcept {
  return reinterpret_cast<const sockaddr*>(&storage_);
}

socklen_t Endpoint::size() const noexcept {
  return family() == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
}

std::string Endpoint::host() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (family() == AF_INET) {
    const auto four = as<sockaddr_in>(storage_);
    return inet_ntop(AF_INET, &four.sin_addr, text.data(), text.size());
  }
  const auto six = as<sockaddr_in6>(storage_);
  std::string host = inet_ntop(AF_INET6, &six.sin6_addr, text.data(), text.size());
  if (six.sin6_scope_id != 0 && if_indextoname(six.sin6_scope_id, text.data()) != nullptr) {
    host += cat("%", text.data());
  }
  return host;
}

// Both families keep the port at the same offset.
std::uint16_t Endpoint::port() const noexcept { return ntohs(as<sockaddr_in>(storage_).sin_port); }

Endpoint Endpoint::with_port(std::uint16_t port) const noexcept {
  Endpoint copy = *this;
  auto address = as<sockaddr_in>(storage_);
  address.sin_port = htons(port);
  std::memcpy(&copy.storage_, &address, sizeof address);
  return copy;
}

bool Endpoint::is_wildcard() const {
  if (family() == AF_INET) return as<sockaddr_in>(storage_).sin_addr.s_addr == INADDR_ANY;
  const auto six = as<sockaddr_in6>(storage_);
  return IN6_IS_ADDR_UNSPECIFIED(&six.sin6_addr);
}

bool Endpoint::is_loopback() const {
  if (family() == AF_INET) {
    return ntohl(as<sockaddr_in>(storage_).sin_addr.s_addr) >> 24U == IN_LOOPBACKNET;
  }
  const auto six = as<sockaddr_in6>(storage_);
  return IN6_IS_ADDR_LOOPBACK(&six.sin6_addr);
}

bool Endpoint::has_host_of(const Endpoint& other) const {
  if (family() != other.family()) return false;
  if (family() == AF_INET) {
    return as<sockaddr_in>(storage_).sin_addr.s_addr ==
           as<sockaddr_in>(other.storage_).sin_addr.s_addr;
  }
  const auto own = as<sockaddr_in6>(storage_);
  const auto theirs = as<sockaddr_in6>(other.storage_);
  return IN6_ARE_ADDR_EQUAL(&own.sin6_addr, &theirs.sin6_addr) &&
         own.sin6_scope_id == theirs.sin6_scope_id;
}

bool Endpoint::covers(const Endpoint& other) const {
  if (port() != other.port()) return false;
  if (!is_wildcard()) return has_host_of(other);
  return family() == AF_INET6 || other.family() == AF_INET;
}

}  // namespace manyworld::detail
