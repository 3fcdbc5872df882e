// Addresses as users write them, and endpoints as sockets take them.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace manyworld::detail {

struct Address {
  /// A name or an IP address, without brackets. For display, it can also be a lookup's text.
  std::string host;
  std::optional<std::uint16_t> port;

  /// `host:port`, with brackets where they are needed.
  [[nodiscard]] std::string text() const;

  friend bool operator==(const Address&, const Address&) = default;
};

/// Throws Exception, naming `option` and what is wrong with it.
Address parse_address(std::string_view text, std::string_view option);

/// An IP address and a port. IPv4 addresses are never held in their IPv6-mapped form.
class Endpoint {
 public:
  Endpoint() = default;
  Endpoint(const sockaddr* address, socklen_t size);

  /// Empty unless `host` is an IP address.
  static std::optional<Endpoint> numeric(const std::string& host, std::uint16_t port);
  static Endpoint local_of(int fd);
  static Endpoint remote_of(int fd);

  [[nodiscard]] int family() const noexcept { return storage_.ss_family; }
  [[nodiscard]] const sockaddr* data() const noexcept;
  [[nodiscard]] socklen_t size() const noexcept;
  [[nodiscard]] std::string host() const;
  [[nodiscard]] std::uint16_t port() const noexcept;
  [[nodiscard]] Endpoint with_port(std::uint16_t port) const noexcept;
  [[nodiscard]] std::string text() const { return Address{host(), port()}.text(); }

  [[nodiscard]] bool is_wildcard() const;
  [[nodiscard]] bool is_loopback() const;
  /// Whether the two have the same IP address, whatever their ports.
  [[nodiscard]] bool has_host_of(const Endpoint& other) const;
  /// Whether a socket that listens here takes connections to `other`.
  [[nodiscard]] bool covers(const Endpoint& other) const;

  friend bool operator==(const Endpoint& a, const Endpoint& b) {
    return a.port() == b.port() && a.has_host_of(b);
  }

 private:
  sockaddr_storage storage_{};
};

}  // namespace manyworld::detail
