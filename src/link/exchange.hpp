// A TCP connection while it carries handshake packets. For the control thread only.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "core/control_loop.hpp"
#include "link/address.hpp"
#include "link/descriptor_budget.hpp"
#include "link/handshake.hpp"
#include "link/link.hpp"
#include "link/security.hpp"

namespace manyworld::detail {

/// What a finished handshake yields, on either side.
struct Connection {
  std::unique_ptr<Link> link;
  /// Why the link is what it is.
  std::string link_reason;
  Endpoint local;
  Endpoint remote;
  std::uint64_t incarnation = 0;
  int pid = 0;
  std::uint64_t process_key = 0;
  Duration timeout{};
  std::string profile;
  bool encrypted = false;
  /// The peer is a process of this user on this machine.
  bool is_local = false;
  /// It is local, and no relay lies between the two.
  bool is_direct = false;
};

/// What this member brings to each handshake.
struct Terms {
  /// 0 for a world that is yet to be accepted: the handshake then chooses it.
  std::uint64_t incarnation = 0;
  Duration timeout{};
  /// Why this side will not share memory; empty if it will.
  std::string shm_veto;
  std::string socket_directory;
  std::string profile;
};

/// The base of the two sides of a handshake. Its owner ends it by dropping it.
class Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  Exchange(ControlLoop& loop, Security security) : loop_(loop), security_(std::move(security)) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  virtual ~Exchange() = default;

 protected:
  virtual void on_connected() {}
  virtual void on_packet(HandshakePacket packet) = 0;
  /// The dialer's first sealed packet may go now.
  virtual void on_secured() {}
  /// A packet that should have been sealed with the key, and was not.
  virtual void on_unproven(const HandshakePacket& packet) = 0;
  /// The socket has been closed.
  virtual void on_failure(const std::string& reason) = 0;

  /// Takes a socket that is connected, or else still `connecting`.
  void open(Fd socket, bool connecting, Duration timeout);
  /// Sets the deadline to `timeout` from now.
  void allow(Duration timeout);
  /// The peer may start its session, and its watchdog, at any moment. So from now on its packets
  /// do not wait for the Pacer.
  void hurry() noexcept { hurried_ = true; }
  /// Has the Pacer run `step`, unless the socket is closed first. If it throws, the exchange fails.
  void pace(Pacer::Step order, Job step);
  /// How many descriptors it holds until its next step. The rest of what it may need is claimed.
  void now_holds(std::size_t descriptors) noexcept {
    claim_.set(descriptors_per_handshake - descriptors);
  }
  /// False if it failed, in which case `on_failure` has been called.
  bool send(const HandshakePacket& packet);
  /// For a refusal that somebody with another token must be able to read.
  bool send_unsealed(const HandshakePacket& packet);
  /// Notes where the peer is. If that or a token calls for it, all later packets are sealed.
  /// Throws Exception.
  void secure(TlsSession::Side side, const Locality& locality);
  [[nodiscard]] bool sealed() const noexcept { return tls_ != nullptr; }
  /// What OpenSSL says of a failure, in brackets, since its configuration can be the cause too.
  [[nodiscard]] std::string tls_remark() const;
  /// Passes a packet to `on_packet`, out of its seal if there has to be one.
  void deliver(HandshakePacket packet);
  /// Whether the link is to be encrypted, if it is TCP.
  [[nodiscard]] bool encrypts() const noexcept {
    return tls_ != nullptr && security_.encrypt && !locality_.direct;
  }
  void fail(const std::string& reason);
  void close();
  /// Ends the exchange. Without a shared-memory link, the socket becomes the link.
  Connection conclude(std::unique_ptr<Link> shm_link, const ShmChoice& choice);

  [[nodiscard]] int socket() const noexcept { return socket_.get(); }
  [[nodiscard]] const Security& security() const noexcept { return security_; }
  [[nodiscard]] ControlLoop& loop() const noexcept { return loop_; }

 private:
  void run_or_fail(const Job& step);
  void on_ready();
  /// Takes what the socket has. Only then is an exchange that is overdue given up.
  void take_step();
  void read_socket();
  /// Has the Pacer call `unseal`, and starts the deadline anew then.
  void pace_handshake();
  void unseal();
  void on_deadline();

  ControlLoop& loop_;
  Security security_;
  Fd socket_;
  std::optional<FdWatch> watch_;
  std::optional<Timer> timer_;
  Duration allowed_{};
  TimePoint deadline_ = never;
  DescriptorClaim claim_{descriptors_per_handshake};
  HandshakeReader reader_;
  Locality locality_;
  std::unique_ptr<TlsSession> tls_;
  Pacer::Step next_step_ = Pacer::Step::first;
  /// The records that have come and that `tls_` has not taken, and those that wait for a packet.
  std::string incoming_records_;
  std::string outgoing_records_;
  /// Counts the calls of `close`, so that a paced job can tell that its connection is gone.
  std::uint64_t closings_ = 0;
  bool connecting_ = false;
  /// It is an incoming one, and nothing has been read.
  bool untouched_ = false;
  bool step_queued_ = false;
  bool overdue_ = false;
  bool hurried_ = false;
};

}  // namespace manyworld::detail
