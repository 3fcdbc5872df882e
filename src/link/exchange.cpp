// A TCP connection while it carries handshake packets.
#include "link/exchange.hpp"

#include <netinet/tcp.h>
#include <poll.h>

#include <cerrno>

#include "core/text.hpp"
#include "link/resolver.hpp"
#include "link/tcp_link.hpp"
#include "link/tls_link.hpp"

namespace manyworld::detail {

void Exchange::open(Fd socket, bool connecting, Duration timeout) {
  socket_ = std::move(socket);
  now_holds(1);
  connecting_ = connecting;
  untouched_ = !connecting;
  reader_ = HandshakeReader();
  locality_ = {};
  const int on = 1;
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  watch_.emplace(loop_, socket_.get(), weakly(weak_from_this(), &Exchange::on_ready));
  watch_->arm(!connecting, connecting);
  allow(timeout);
}

void Exchange::allow(Duration timeout) {
  allowed_ = timeout;
  deadline_ = deadline_after(timeout);
  overdue_ = false;
  if (!timer_) timer_.emplace(loop_, weakly(weak_from_this(), &Exchange::on_deadline));
  timer_->arm(deadline_);
}

void Exchange::pace(Pacer::Step order, Job step) {
  security_.pacer->run(loop_, order,
                       [weak = weak_from_this(), closings = closings_, step = std::move(step)] {
                         const auto self = weak.lock();
                         if (self && self->closings_ == closings) self->run_or_fail(step);
                       });
}

// A step that is left half done may have no deadline running, and so would never end.
void Exchange::run_or_fail(const Job& step) {
  try {
    step();
  } catch (const std::exception& error) {
    fail(printable(error.what()));
  }
}

void Exchange::secure(TlsSession::Side side, const Locality& locality) {
  locality_ = locality;
  const std::optional<TlsKey> key = security_.key_for(locality);
  if (!key) return;
  next_step_ = Pacer::Step::first;
  tls_ = std::make_unique<TlsSession>(side, *key, [this](Bytes into) {
    const std::size_t count =
        incoming_records_.copy(reinterpret_cast<char*>(into.data()), into.size());
    incoming_records_.erase(0, count);
    return count;
  });
  if (side == TlsSession::Side::dialer) pace_handshake();
}

std::string Exchange::tls_remark() const {
  return tls_ && tls_->failure() ? cat(" (OpenSSL: ", *tls_->failure(), ")") : "";
}

bool Exchange::send(const HandshakePacket& packet) {
  if (!tls_ || !tls_->established()) return send_unsealed(packet);
  ByteWriter out;
  encode_packet(out, packet);
  tls_->encrypt(out.bytes(), outgoing_records_);
  if (!tls_->failure()) return send_unsealed(Sealed{std::exchange(outgoing_records_, {})});
  fail(cat("TLS failed: ", *tls_->failure()));
  return false;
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
  tls_.reset();
  incoming_records_.clear();
  outgoing_records_.clear();
  claim_.set(0);
  step_queued_ = overdue_ = hurried_ = false;
  ++closings_;
}

Connection Exchange::conclude(std::unique_ptr<Link> shm_link, const ShmChoice& choice) {
  Connection connection;
  connection.local = Endpoint::local_of(socket_.get());
  connection.remote = Endpoint::remote_of(socket_.get());
  connection.link_reason =
      choice.shared ? "shared memory: same machine" : "no shared memory: " + choice.reason;
  watch_.reset();
  connection.link = choice.shared ? std::move(shm_link) : make_tcp_link(std::move(socket_));
  connection.encrypted = !choice.shared && encrypts();
  if (connection.encrypted) {
    connection.link = make_tls_link(std::move(connection.link), std::move(tls_));
  }
  connection.is_local = locality_.peer == Locality::Peer::same_user;
  connection.is_direct = choice.shared || locality_.direct;
  close();
  return connection;
}

void Exchange::on_ready() {
  if (!socket_ || step_queued_) return;
  if (hurried_) return run_or_fail([this] { take_step(); });
  pace(std::exchange(untouched_, false) ? Pacer::Step::first : Pacer::Step::later,
       [this] { take_step(); });
  step_queued_ = true;
}

void Exchange::take_step() {
  step_queued_ = false;
  pollfd connected{socket_.get(), POLLOUT, 0};
  if (!overdue_ || !connecting_ || poll(&connected, 1, 0) > 0) read_socket();
  if (!overdue_) return;
  fail(cat(connecting_ ? "no connection after " : "no answer to the handshake after ", allowed_));
}

void Exchange::read_socket() {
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
  if (!tls_) return on_packet(std::move(packet));
  auto* outer = std::get_if<Sealed>(&packet);
  // The two sides take turns, so no records wait here when more come.
  if (outer == nullptr || !incoming_records_.empty()) return on_unproven(packet);
  incoming_records_ = std::move(outer->records);
  tls_->established() ? unseal() : pace_handshake();
}

void Exchange::pace_handshake() {
  // The wait for this side's own turn is no fault of the peer's.
  deadline_ = never;
  overdue_ = false;
  pace(std::exchange(next_step_, Pacer::Step::later), [this] {
    allow(allowed_);
    unseal();
  });
}

void Exchange::unseal() {
  const bool was_established = tls_->established();
  tls_->shake_hands(outgoing_records_);
  std::array<std::byte, TlsSession::max_record_bytes> record;
  const ConstBytes plain = Bytes(record).first(tls_->decrypt(record));
  if (tls_->ran_short()) return fail("out of memory");
  if (tls_->failure() || !incoming_records_.empty()) return on_unproven(Sealed{});

  if (!plain.empty()) {
    std::optional<HandshakePacket> inner = decode_packet(plain);
    return inner ? on_packet(std::move(*inner)) : fail("what answers there is not Manyworld");
  }
  // The dialer's last step of the TLS handshake goes with its first packet.
  if (!was_established && tls_->established() && !outgoing_records_.empty()) return on_secured();
  if (outgoing_records_.empty()) return on_unproven(Sealed{});
  send_unsealed(Sealed{std::exchange(outgoing_records_, {})});
}

void Exchange::on_deadline() {
  if (!timer_) return;
  if (Clock::now() < deadline_) return timer_->arm(deadline_);
  // It may be this side that is late, with the answer waiting in the socket.
  overdue_ = true;
  on_ready();
}

}  // namespace manyworld::detail
