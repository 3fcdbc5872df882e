// A client for the few requests that start-up makes of torch's TCPStore.
//
// The protocol is that of torch/csrc/distributed/c10d/TCPStoreBackend.hpp, from torch 2.2 on.
#include "link/torch_store.hpp"

#include <netinet/tcp.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "core/text.hpp"
#include "link/resolver.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

enum class Query : std::uint8_t { validate = 0, set = 1, get = 3, add = 4, check = 5, wait = 6 };

constexpr std::uint32_t validation_number = 0x3C85F7CE;
constexpr std::uint8_t key_is_ready = 0;
constexpr std::size_t max_value_bytes = std::size_t{64} << 10U;
constexpr Duration store_patience = 3s;

void put_text(ByteWriter& out, std::string_view text) {
  out.put(std::uint64_t{text.size()});
  out.put_raw(text.data(), text.size());
}

ByteWriter request_about(Query query, std::string_view key) {
  ByteWriter out;
  out.put(query);
  // These two take a list of keys.
  if (query == Query::check || query == Query::wait) out.put(std::uint64_t{1});
  // torch's own clients put a slash before every key, and can then read ours.
  put_text(out, cat("/", key));
  return out;
}

/// When nobody listens on a local port, the kernel can give a dial that very port as its own. Such
/// a socket is made to close at once, so that it does not keep the port from the next store.
bool reset_if_connected_to_itself(const Fd& socket) {
  if (Endpoint::local_of(socket.get()) != Endpoint::remote_of(socket.get())) return false;
  const linger none{.l_onoff = 1, .l_linger = 0};
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &none, sizeof none);
  return true;
}

}  // namespace

TorchStore::TorchStore(const Address& address, const Fd* stop)
    : name_(address.text()), stop_(stop) {
  const Resolution resolution = resolve(address.host);
  std::string failure = resolution.failure;
  for (const Endpoint& record : resolution.endpoints) {
    socket_ = start_connecting(record.with_port(address.port.value_or(0)));
    int error = errno;
    if (socket_)
      error = ready(POLLOUT, deadline_after(store_patience)) ? connect_error(socket_) : ETIMEDOUT;
    if (error == 0 && reset_if_connected_to_itself(socket_)) error = ECONNREFUSED;
    if (error == 0) {
      greet();
      return;
    }
    if (failure.empty()) failure = errno_text(error);
  }
  fail(failure);
}

void TorchStore::greet() {
  const auto set_option = [&](int level, int option, int value) {
    setsockopt(socket_.get(), level, option, &value, sizeof value);
  };
  set_option(IPPROTO_TCP, TCP_NODELAY, 1);
  // A machine that loses its power closes no connection. This notices within 12 s.
  set_option(SOL_SOCKET, SO_KEEPALIVE, 1);
  for (const int option : {TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_KEEPCNT}) {
    set_option(IPPROTO_TCP, option, 3);
  }
  // In one write: the server drops a client whose greeting comes in two.
  ByteWriter greeting;
  greeting.put(Query::validate, validation_number);
  send(greeting);
}

std::int64_t TorchStore::increment(std::string_view full_key) {
  ByteWriter request;
  request.put(Query::add);
  put_text(request, full_key);
  request.put(std::int64_t{1});
  send(request);
  return receive<std::int64_t>();
}

// The store sends nothing unasked, so the socket becomes readable only when it is closed.
void TorchStore::wait_until_closed() const { ready(POLLIN, never); }

void TorchStore::set(std::string_view key, std::string_view value) {
  ByteWriter request = request_about(Query::set, key);
  put_text(request, value);
  send(request);
  // A set has no answer, but requests are served in order.
  if (!has(key)) fail("it did not keep the key");
}

std::optional<std::string> TorchStore::get(std::string_view key, Duration wait) {
  if (!has(key)) {
    // Waiting there spares the store a new connection from every rank at every dial.
    send(request_about(Query::wait, key));
    if (!ready(POLLIN, deadline_after(wait))) return {};
    receive<std::uint8_t>();
  }
  send(request_about(Query::get, key));
  const auto size = receive<std::uint64_t>();
  if (size > max_value_bytes) fail("its value is not an address");
  std::string value(size, '\0');
  receive(value.data(), value.size());
  return value;
}

bool TorchStore::has(std::string_view key) {
  send(request_about(Query::check, key));
  const auto answer = receive<std::uint8_t>();
  if (answer > 1) fail("what answers there is not a TCPStore");
  return answer == key_is_ready;
}

bool TorchStore::ready(short events, TimePoint deadline) const {
  std::array wanted{pollfd{socket_.get(), events, 0},
                    pollfd{stop_ != nullptr ? stop_->get() : -1, POLLIN, 0}};
  for (TimePoint now = Clock::now(); now < deadline; now = Clock::now()) {
    const Duration wait = std::min<Duration>(deadline - now, 1h);
    if (poll(wanted.data(), wanted.size(), static_cast<int>(wait / 1ms) + 1) <= 0) continue;
    if (wanted[1].revents != 0) fail("the wait was stopped");
    return true;
  }
  return false;
}

void TorchStore::send(const ByteWriter& request) {
  const TimePoint deadline = deadline_after(store_patience);
  for (ConstBytes rest = request.bytes(); !rest.empty();) {
    if (!ready(POLLOUT, deadline)) fail(errno_text(ETIMEDOUT));
    const ssize_t sent = ::send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) fail(errno_text(errno));
    if (sent > 0) rest = rest.subspan(static_cast<std::size_t>(sent));
  }
}

void TorchStore::receive(void* data, std::size_t size) {
  const TimePoint deadline = stop_ != nullptr ? never : deadline_after(store_patience);
  for (Bytes rest(static_cast<std::byte*>(data), size); !rest.empty();) {
    if (!ready(POLLIN, deadline)) fail(cat("no answer after ", store_patience));
    const ssize_t got = recv(socket_.get(), rest.data(), rest.size(), 0);
    if (got == 0) fail("it hung up, as a store older than torch 2.2 or another program would");
    if (got < 0 && errno != EAGAIN) fail(errno_text(errno));
    if (got > 0) rest = rest.subspan(static_cast<std::size_t>(got));
  }
}

void TorchStore::fail(std::string_view reason) const {
  throw_error(Errc::unavailable, "cannot use the store at ", name_, ": ", reason);
}

}  // namespace manyworld::detail
