// An HTTP client for loopback that sends exactly the bytes that a test gives it.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <string>

#include "support/sockets.hpp"
#include "support/wait.hpp"

namespace manyworld::test {

struct HttpReply {
  /// 0 if the server hung up without an answer.
  int status = 0;
  std::string header{};
  std::string body{};
};

inline int port_in(const std::string& address) {
  return std::stoi(address.substr(address.rfind(':') + 1));
}

inline std::string request_for(const std::string& path, const std::string& method = "GET") {
  return method + " " + path + " HTTP/1.1\r\nHost: localhost\r\n\r\n";
}

/// Reads until the server has finished.
inline HttpReply reply_on(const Socket& socket) {
  std::string bytes;
  for (std::array<char, 65536> chunk{};;) {
    pollfd readable{socket.descriptor(), POLLIN, 0};
    // Less than the time after which the server drops a client by itself.
    if (poll(&readable, 1, 20'000) != 1) give_up("the HTTP server does not answer");
    const ssize_t size = recv(socket.descriptor(), chunk.data(), chunk.size(), 0);
    if (size <= 0) break;
    bytes.append(chunk.data(), static_cast<std::size_t>(size));
  }
  const std::size_t end = bytes.find("\r\n\r\n");
  if (!bytes.starts_with("HTTP/1.1 ") || end == std::string::npos) return {};
  return {std::stoi(bytes.substr(9)), bytes.substr(0, end + 2), bytes.substr(end + 4)};
}

inline Socket send_to(const std::string& address, std::string_view bytes) {
  Socket socket = Socket::dial(port_in(address));
  if (!socket) give_up("nothing listens on " + address);
  socket.write_some(bytes);
  return socket;
}

inline HttpReply http_get(const std::string& address, const std::string& path) {
  return reply_on(send_to(address, request_for(path)));
}

}  // namespace manyworld::test
