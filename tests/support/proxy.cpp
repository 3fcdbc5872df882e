// Implements Proxy, as one thread that polls non-blocking sockets.
#include "support/proxy.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <utility>

namespace manyworld::test {
namespace {

constexpr int chunk_size = 32 * 1024;

}  // namespace

Proxy::Proxy(int target_port)
    : target_port_(target_port), listener_(Socket::listen(port_.number())) {
  // With a small buffer, a slow proxy slows the dialler down at once.
  const int buffer_size = 8 * chunk_size;
  ::setsockopt(listener_.descriptor(), SOL_SOCKET, SO_RCVBUF, &buffer_size, sizeof(buffer_size));
  thread_ = std::jthread([this](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (!step()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
}

void Proxy::listen_here() {
  const std::lock_guard lock(mutex_);
  listener_ = Socket::listen(port_.number());
}

void Proxy::set(Mode mode) {
  const std::lock_guard lock(mutex_);
  mode_ = mode;
  if (mode == Mode::cut) connections_.clear();
}

void Proxy::set_filter(From from, Filter filter) {
  const std::lock_guard lock(mutex_);
  (from == From::dialler ? from_dialler_ : from_target_) = std::move(filter);
}

void Proxy::leave_half_open() {
  const std::lock_guard lock(mutex_);
  for (Connection& connection : connections_) {
    half_open_.push_back(std::move(connection.target.socket));
  }
  connections_.clear();
}

bool Proxy::relay(Side& from, const Side& to, const Filter& filter) const {
  if (from.held.empty() && !from.ended) {
    from.held.resize(chunk_size);
    const ssize_t got =
        ::recv(from.socket.descriptor(), from.held.data(), chunk_size, MSG_DONTWAIT);
    from.ended = got == 0 || (got < 0 && errno != EAGAIN);
    from.held.resize(static_cast<std::size_t>(std::max<ssize_t>(got, 0)));
    if (from.ended) ::shutdown(to.socket.descriptor(), SHUT_WR);
    if (filter && got > 0) filter(from.held);
  }
  if (from.held.empty()) return false;
  const std::size_t most = mode_ == Mode::trickle ? 4 : from.held.size();
  const ssize_t sent = ::send(to.socket.descriptor(), from.held.data(),
                              std::min(most, from.held.size()), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent < 0 && errno == EAGAIN) return false;
  from.held.erase(0, sent < 0 ? from.held.size() : static_cast<std::size_t>(sent));
  return true;
}

bool Proxy::step() {
  const std::lock_guard lock(mutex_);
  if (mode_ == Mode::silent) return false;
  if (Socket dialler = listener_.accept(); dialler && mode_ != Mode::cut) {
    if (Socket target = Socket::dial(target_port_)) {
      connections_.push_back({{std::move(dialler)}, {std::move(target)}});
    }
  }
  bool moved = false;
  for (Connection& connection : connections_) {
    if (relay(connection.dialler, connection.target, from_dialler_)) moved = true;
    if (relay(connection.target, connection.dialler, from_target_)) moved = true;
  }
  connections_.remove_if([](const Connection& c) { return c.dialler.ended && c.target.ended; });
  return moved && mode_ != Mode::slow && mode_ != Mode::trickle;
}

}  // namespace manyworld::test
