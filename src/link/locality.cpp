// The Unix socket's credentials, and the one message that each side sends over it.
#include "link/locality.hpp"

#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "core/text.hpp"
#include "link/address.hpp"

namespace manyworld::detail {
namespace {

std::string socket_name(const ProbeName& name) { return cat("manyworld-dialer-", name.number); }

/// In a user namespace, the kernel shows every user that has no number there as this one.
bool may_stand_for_anybody(uid_t user) {
  constexpr uid_t nobody = 65534;
  if (user != nobody) return false;
  std::uint64_t inside = 0;
  std::uint64_t outside = 0;
  std::uint64_t count = 0;
  std::ifstream("/proc/self/uid_map") >> inside >> outside >> count;
  return count != UINT32_MAX;
}

Locality::Peer user_of(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  require_system(getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0,
                 "cannot read a Unix socket's credentials");
  const bool same = peer.uid == geteuid() && !may_stand_for_anybody(peer.uid);
  return same ? Locality::Peer::same_user : Locality::Peer::other_user;
}

/// The same at both ends of a direct connection.
std::string view_of(int tcp_socket, bool is_dialer) {
  const std::string own = Endpoint::local_of(tcp_socket).text();
  const std::string other = Endpoint::remote_of(tcp_socket).text();
  return is_dialer ? cat(own, " ", other) : cat(other, " ", own);
}

bool say(const Fd& socket, const std::string& text) {
  const bool sent = send(socket.get(), text.data(), text.size(), MSG_NOSIGNAL) >= 0;
  require_system(sent || errno == EPIPE || errno == ECONNRESET, "cannot write to a Unix socket");
  return sent;
}

std::string hear(const Fd& socket) {
  std::array<char, 512> text{};
  const ssize_t got = recv(socket.get(), text.data(), text.size(), 0);
  return {text.data(), static_cast<std::size_t>(std::max<ssize_t>(got, 0))};
}

TlsKey random_key() {
  TlsKey key;
  if (getrandom(key.data(), key.size(), GRND_NONBLOCK) == std::ssize(key)) return key;
  const std::array words{random_id(), random_id(), random_id(), random_id()};
  std::memcpy(key.data(), words.data(), key.size());
  return key;
}

/// Empty if nothing of that name is there.
Fd visit(const ProbeName& name, const std::string& directory) {
  Fd socket = connect_unix(socket_name(name), directory);
  const bool is_shortage = errno_code(errno, Errc::unavailable) == Errc::resource_exhausted;
  require_system(socket || !is_shortage, "cannot connect to a Unix socket");
  return socket;
}

}  // namespace

LocalityProbe::LocalityProbe(const std::string& socket_directory)
    : name_{random_id()}, abstract_(socket_name(name_), "") {
  try {
    if (!socket_directory.empty()) in_directory_.emplace(socket_name(name_), socket_directory);
    name_.also_in_directory = in_directory_.has_value();
  } catch (const Exception& error) {
    // Within one network namespace, a directory that cannot be used only costs shared memory.
    if (error.code() == Errc::resource_exhausted) throw;
    directory_failure_ = error.error().cause;
  }
}

Locality LocalityProbe::conclude(int tcp_socket) const {
  Locality locality;
  for (const UnixListener* listener : {&abstract_, in_directory_ ? &*in_directory_ : nullptr}) {
    // Any local process can connect, but no more than the backlog holds can be ahead.
    for (int i = 0; listener != nullptr && i < 16; ++i) {
      const Fd socket = listener->accept();
      require_system(socket || errno == EAGAIN, "cannot accept on a Unix socket");
      if (!socket) break;
      locality.peer = user_of(socket);
      if (locality.peer != Locality::Peer::same_user) continue;

      locality.key = random_key();
      const std::string view = view_of(tcp_socket, true);
      locality.direct = hear(socket) == view && listener == &abstract_;
      say(socket, std::string(locality.key.begin(), locality.key.end()) + view);
      return locality;
    }
  }
  return locality;
}

LocalityVisit::LocalityVisit(const ProbeName& name,
                             const std::vector<std::string>& socket_directories, int tcp_socket)
    : socket_(visit(name, "")) {
  for (const std::string& directory : socket_directories) {
    if (socket_) break;
    socket_ = visit(name, directory);
    is_abstract_ = false;
  }
  if (socket_) owner_ = user_of(socket_);
  if (owner_ == Locality::Peer::same_user) say(socket_, view_of(tcp_socket, false));
}

Locality LocalityVisit::conclude(int tcp_socket) const {
  if (owner_ != Locality::Peer::same_user) return {owner_};
  const std::string answer = hear(socket_);
  Locality locality;
  if (answer.size() <= locality.key.size()) return locality;
  std::memcpy(locality.key.data(), answer.data(), locality.key.size());
  locality.peer = owner_;
  locality.direct =
      is_abstract_ && answer.substr(locality.key.size()) == view_of(tcp_socket, false);
  return locality;
}

}  // namespace manyworld::detail
