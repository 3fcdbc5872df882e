// A TCP connection while it carries handshake packets.
#include "link/exchange.hpp"

#include <netinet/tcp.h>

#include <cerrno>

#include "core/text.hpp"
#include "link/resolver.hpp"
#include "link/tcp_link.hpp"

namespace manyworld::detail {

void Exchange::open(Fd socket, bool connecting, Duration timeout) {
  socket_ = std::move(socket);
  connecting_ = connecting;
  reader_ = HandshakeReader();
  seal_.reset();
  const int on = 1;
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  watch_.emplace(loop_, socket_.get(), weakly(weak_from_this(), &Exchange::on_ready));
  watch_->arm(!connecting, connecting);
  allow(timeout);
}

void Exchange::allow(Duration timeout) {
  allowed_ = timeout;
  timer_.emplace(loop_, weakly(weak_from_this(), &Exchange::on_deadline));
  timer_->arm(deadline_after(timeout));
}

bool Exchange::send(const HandshakePacket& packet) {
  if (!seal_) return send_unsealed(packet);
  ByteWriter out;
  encode_packet(out, packet);
  const std::string content(reinterpret_cast<const char*>(out.bytes().data()), out.size());
  return send_unsealed(Sealed{content, seal_->sign(content)});
}

Ticket Exchange::masked(Ticket ticket) const {
  if (seal_) ticket.secret ^= seal_->shared_secret();
  return ticket;
}

bool Exchange::send_unsealed(const HandshakePacket& packet) {
  ByteWriter out;
  encode_packet(out, packet);
  // The two sides take turns, so the socket's buffer is empty and takes a whole packet.
  const ssize_t sent = ::send(socket_.get(), out.bytes().data(), out.size(), MSG_NOSIGNAL);
  if (sent == static_cast<ssize_t>(out.size())) return true;
  fail(errno_text(sent < 0 ? errno : ENOBUFS));
  return false;
}

void Exchange::fail(const std::string& reason) {
  close();
  on_failure(reason);
}

void Exchange::close() {
  timer_.reset();
  watch_.reset();
  socket_ = Fd();
}

Connection Exchange::conclude(std::unique_ptr<Link> shm_link, const ShmChoice& choice) {
  Connection connection;
  connection.local = Endpoint::local_of(socket_.get());
  connection.remote = Endpoint::remote_of(socket_.get());
  connection.link_reason =
      choice.shared ? "shared memory: same machine" : "no shared memory: " + choice.reason;
  watch_.reset();
  connection.link = choice.shared ? std::move(shm_link) : make_tcp_link(std::move(socket_));
  close();
  return connection;
}

void Exchange::on_ready() {
  if (std::exchange(connecting_, false)) {
    if (const int error = connect_error(socket_); error != 0) return fail(errno_text(error));
    watch_->arm(true, false);
    return on_connected();
  }
  for (;;) {
    const Bytes space = reader_.space();
    const ssize_t got = recv(socket_.get(), space.data(), space.size(), 0);
    if (got == 0) return fail("connection closed during the handshake");
    if (got < 0 && errno != EAGAIN && errno != EINTR) return fail(errno_text(errno));
    if (got < 0) return watch_->arm(true, false);
    std::optional<HandshakePacket> packet = reader_.advance(static_cast<std::size_t>(got));
    if (reader_.malformed()) return fail("what answers there is not Manyworld");
    if (packet) {
      watch_->arm(true, false);
      return deliver(std::move(*packet));
    }
  }
}

void Exchange::deliver(HandshakePacket packet) {
  if (!seal_) return on_packet(std::move(packet));
  const auto* outer = std::get_if<Sealed>(&packet);
  if (outer == nullptr || !seal_->verify(outer->content, outer->signature))
    return on_unproven(packet);
  std::optional<HandshakePacket> inner = decode_packet(std::as_bytes(std::span(outer->content)));
  if (!inner) return fail("what answers there is not Manyworld");
  on_packet(std::move(*inner));
}

void Exchange::on_deadline() {
  fail(cat(connecting_ ? "no connection after " : "no answer to the handshake after ", allowed_));
}

}  // namespace manyworld::detail
