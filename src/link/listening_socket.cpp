// Binds a listening socket, and says why if it cannot.
#include "link/listening_socket.hpp"

#include <cerrno>

#include "core/text.hpp"

namespace manyworld::detail {

Fd listening_socket(const Endpoint& endpoint) {
  Fd fd = Fd::open(
      [&] { return socket(endpoint.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (fd) {
    // Not SO_REUSEPORT, which would let a second host bind beside a frozen one.
    const int on = 1;
    const int off = 0;
    setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (endpoint.family() == AF_INET6) {
      setsockopt(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    }
  }
  if (!fd || bind(fd.get(), endpoint.data(), endpoint.size()) != 0 ||
      listen(fd.get(), SOMAXCONN) != 0) {
    const int error = errno;
    Errc code = errno_code(error, Errc::invalid_argument);
    if (error == EADDRINUSE) code = Errc::address_in_use;
    if (error == EADDRNOTAVAIL || error == EAFNOSUPPORT) code = Errc::unavailable;
    throw_error(code, "cannot listen on ", endpoint.text(), ": ", errno_text(error),
                error == EADDRINUSE ? "; choose another port, or stop what holds this one" : "");
  }
  return fd;
}

}  // namespace manyworld::detail
