// Listens and dials for Gloo's pairs, and checks the invitations' secrets.
#include "channel/gloo/meeting.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <system_error>
#include <vector>

namespace manyworld::detail {
namespace {

using Secret = Invitation::Secret;
using SteadyClock = std::chrono::steady_clock;

constexpr int abort_check_ms = 10;
/// The connections, beyond one per guest, that may wait to say a secret. One more displaces the
/// oldest, and a guest that is displaced dials again.
constexpr std::size_t max_strangers = 32;

[[noreturn]] void throw_system(int number, const std::string& what) {
  throw std::system_error(number, std::generic_category(), what);
}

struct SocketAddress {
  SocketAddress(const std::string& host, std::uint16_t port) {
    addrinfo hints{};
    hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* found = nullptr;
    if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
      throw std::runtime_error("\"" + host + "\" is no IP address");
    }
    size = found->ai_addrlen;
    std::memcpy(&storage, found->ai_addr, size);
    freeaddrinfo(found);
  }

  sockaddr* data() { return reinterpret_cast<sockaddr*>(&storage); }
  [[nodiscard]] std::uint16_t port() const {
    return ntohs(storage.ss_family == AF_INET
                     ? reinterpret_cast<const sockaddr_in*>(&storage)->sin_port
                     : reinterpret_cast<const sockaddr_in6*>(&storage)->sin6_port);
  }
  [[nodiscard]] OwnedSocket open() const {
    OwnedSocket opened(socket(storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (!opened) throw_system(errno, "cannot open a socket");
    return opened;
  }

  sockaddr_storage storage{};
  socklen_t size = 0;
};

Secret make_secret() {
  Secret secret{};
  while (getrandom(secret.data(), secret.size(), 0) != std::ssize(secret)) {
    if (errno != EINTR) throw_system(errno, "cannot make a secret");
  }
  return secret;
}

/// In constant time.
bool same_secret(const Secret& one, const Secret& other) {
  unsigned difference = 0;
  for (std::size_t i = 0; i < one.size(); ++i) {
    difference |= static_cast<unsigned char>(one[i] ^ other[i]);
  }
  return difference == 0;
}

/// A new connection has room for all of it. False if the connection has ended.
bool say(const OwnedSocket& socket, const Secret& secret) {
  return send(socket.get(), secret.data(), secret.size(), MSG_NOSIGNAL) == std::ssize(secret);
}

/// A connection whose other end has yet to say a secret.
struct Unproven {
  enum class Heard { part, all, end };

  /// It leaves what follows the secret, which is Gloo's.
  Heard hear() {
    const ssize_t count = recv(socket.get(), secret.data() + filled, secret.size() - filled, 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return Heard::part;
    if (count <= 0) return Heard::end;
    filled += static_cast<std::size_t>(count);
    return filled == secret.size() ? Heard::all : Heard::part;
  }

  OwnedSocket socket;
  Secret secret{};
  std::size_t filled = 0;
};

/// Waits a moment for an event, and says whether there is one.
bool poll_briefly(std::span<pollfd> sockets, const Aborted& aborted) {
  if (aborted()) throw std::runtime_error("the connect was given up");
  const int ready = poll(sockets.data(), sockets.size(), abort_check_ms);
  if (ready < 0 && errno != EINTR) throw_system(errno, "cannot wait for a connection");
  return ready > 0;
}

class Reception {
 public:
  const Invitation& expect(int rank, const std::string& host) {
    Door& door = doors_[host];
    if (!door.socket) door = open_door(host);
    return expected_[rank] = {host, door.port, make_secret(), make_secret()};
  }

  std::map<int, OwnedSocket> wait(const Aborted& aborted) {
    while (!expected_.empty()) {
      std::vector<pollfd> sockets;
      sockets.reserve(doors_.size() + callers_.size());
      for (const auto& entry : doors_) sockets.push_back({entry.second.socket.get(), POLLIN, 0});
      for (const Unproven& caller : callers_) sockets.push_back({caller.socket.get(), POLLIN, 0});
      if (!poll_briefly(sockets, aborted)) continue;
      for (Unproven& caller : callers_) hear(caller);
      std::erase_if(callers_, [](const Unproven& caller) { return !caller.socket; });
      for (const auto& entry : doors_) {
        if (!expected_.empty()) accept_one(entry.second);
      }
    }
    return std::move(guests_);
  }

 private:
  struct Door {
    OwnedSocket socket;
    std::uint16_t port = 0;
  };

  static Door open_door(const std::string& host) {
    SocketAddress address(host, 0);
    OwnedSocket socket = address.open();
    if (bind(socket.get(), address.data(), address.size) != 0 ||
        listen(socket.get(), SOMAXCONN) != 0 ||
        getsockname(socket.get(), address.data(), &address.size) != 0) {
      const int number = errno;
      throw_system(number, "cannot listen on " + host);
    }
    return {std::move(socket), address.port()};
  }

  void accept_one(const Door& door) {
    OwnedSocket socket(accept4(door.socket.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket) {
      callers_.push_back({std::move(socket)});
      if (callers_.size() > expected_.size() + max_strangers) callers_.pop_front();
    } else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
      make_room(door, errno);
    }
    // Any other error is about that one connection, which has gone.
  }

  /// `accept` reports a shortage even if nobody is at the door.
  void make_room(const Door& door, int shortage) {
    pollfd waiting{door.socket.get(), POLLIN, 0};
    if (poll(&waiting, 1, 0) <= 0) return;
    if (callers_.empty()) throw_system(shortage, "cannot accept a connection");
    callers_.pop_front();
  }

  /// Takes the caller's socket, unless it has more to say.
  void hear(Unproven& caller) {
    const Unproven::Heard heard = caller.hear();
    if (heard == Unproven::Heard::part) return;
    OwnedSocket socket = std::move(caller.socket);
    if (heard == Unproven::Heard::end) return;
    const auto guest = std::ranges::find_if(
        expected_, [&](const auto& each) { return same_secret(each.second.knock, caller.secret); });
    if (guest == expected_.end() || !say(socket, guest->second.answer)) return;
    guests_[guest->first] = std::move(socket);
    expected_.erase(guest);
  }

  std::map<std::string, Door> doors_;
  std::map<int, Invitation> expected_;
  std::deque<Unproven> callers_;
  std::map<int, OwnedSocket> guests_;
};

class Visit {
 public:
  Visit(const Invitation& invitation, std::chrono::milliseconds limit, const Aborted& aborted)
      : invitation_(invitation),
        aborted_(aborted),
        deadline_(SteadyClock::now() + limit),
        failure_("cannot connect to " + invitation.host + " port " +
                 std::to_string(invitation.port)) {}

  /// Empty if the other side hung up, as it does when strangers crowd it.
  [[nodiscard]] OwnedSocket attempt() const {
    Unproven host{dial()};
    if (!host.socket || !say(host.socket, invitation_.knock)) return {};
    Unproven::Heard heard = Unproven::Heard::part;
    while (heard == Unproven::Heard::part) {
      await(host.socket, POLLIN);
      heard = host.hear();
    }
    if (heard == Unproven::Heard::end) return {};
    if (!same_secret(host.secret, invitation_.answer)) {
      throw std::runtime_error(failure_ + ": somebody other than the peer answers there");
    }
    return std::move(host.socket);
  }

 private:
  [[nodiscard]] OwnedSocket dial() const {
    SocketAddress address(invitation_.host, invitation_.port);
    OwnedSocket socket = address.open();
    int error = connect(socket.get(), address.data(), address.size) == 0 ? 0 : errno;
    if (error == EINPROGRESS) {
      await(socket, POLLOUT);
      socklen_t size = sizeof error;
      if (getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size) != 0) error = errno;
    }
    if (error == ECONNRESET || error == EPIPE) return {};
    if (error != 0) throw_system(error, failure_);
    return socket;
  }

  void await(const OwnedSocket& socket, short event) const {
    std::array sockets{pollfd{socket.get(), event, 0}};
    do {
      if (SteadyClock::now() >= deadline_) throw_system(ETIMEDOUT, failure_);
    } while (!poll_briefly(sockets, aborted_));
  }

  const Invitation& invitation_;
  const Aborted& aborted_;
  const SteadyClock::time_point deadline_;
  const std::string failure_;
};

std::string_view text_of(const Secret& secret) { return {secret.data(), secret.size()}; }

bool read_secret(ByteReader& in, Secret& secret) {
  const std::string_view text = in.text();
  text.copy(secret.data(), secret.size());
  return text.size() == secret.size();
}

}  // namespace

ByteWriter Invitation::encode() const {
  ByteWriter out;
  out.put(host, port, text_of(knock), text_of(answer));
  return out;
}

std::optional<Invitation> Invitation::decode(ByteReader& in) {
  Invitation invitation{std::string(in.text()), in.get<std::uint16_t>()};
  if (!read_secret(in, invitation.knock) || !read_secret(in, invitation.answer)) return {};
  return invitation;
}

std::map<int, OwnedSocket> receive_guests(
    const std::map<int, std::string>& hosts,
    const std::function<void(int rank, const Invitation&)>& invite, const Aborted& aborted) {
  Reception reception;
  for (const auto& [rank, host] : hosts) invite(rank, reception.expect(rank, host));
  return reception.wait(aborted);
}

OwnedSocket follow_invitation(const Invitation& invitation, std::chrono::milliseconds limit,
                              const Aborted& aborted) {
  const Visit visit(invitation, limit, aborted);
  for (;;) {
    if (OwnedSocket socket = visit.attempt()) return socket;
    poll_briefly({}, aborted);
  }
}

}  // namespace manyworld::detail
