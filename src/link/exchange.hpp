// A TCP connection while it carries handshake packets. For the control thread only.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "core/control_loop.hpp"
#include "link/address.hpp"
#include "link/handshake.hpp"
#include "link/link.hpp"
#include "link/token.hpp"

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
  Duration timeout{};
  std::string profile;
  bool encrypted = false;
  /// The peer is a process of this user on this machine.
  bool is_local = false;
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
  explicit Exchange(ControlLoop& loop) : loop_(loop) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  virtual ~Exchange() = default;

 protected:
  virtual void on_connected() {}
  virtual void on_packet(HandshakePacket packet) = 0;
  /// A packet that should have been sealed by the other side, and was not.
  virtual void on_unproven(const HandshakePacket& packet) = 0;
  /// The socket has been closed.
  virtual void on_failure(const std::string& reason) = 0;

  /// Takes a socket that is connected, or else still `connecting`.
  void open(Fd socket, bool connecting, Duration timeout);
  /// Sets the deadline to `timeout` from now.
  void allow(Duration timeout);
  /// False if it failed, in which case `on_failure` has been called.
  bool send(const HandshakePacket& packet);
  /// For a refusal that somebody with another token must be able to read.
  bool send_unsealed(const HandshakePacket& packet);
  /// From now on, packets are sealed in both directions.
  void seal_with(Seal seal) { seal_ = std::move(seal); }
  [[nodiscard]] bool sealed() const noexcept { return seal_.has_value(); }
  /// Hides the ticket's secret from eavesdroppers if there is a token, or reveals it again.
  [[nodiscard]] Ticket masked(Ticket ticket) const;
  void fail(const std::string& reason);
  void close();
  /// Ends the exchange. Without a shared-memory link, the socket becomes the link.
  Connection conclude(std::unique_ptr<Link> shm_link, const ShmChoice& choice);

  [[nodiscard]] int socket() const noexcept { return socket_.get(); }
  [[nodiscard]] ControlLoop& loop() const noexcept { return loop_; }

 private:
  void on_ready();
  void deliver(HandshakePacket packet);
  void on_deadline();

  ControlLoop& loop_;
  Fd socket_;
  std::optional<FdWatch> watch_;
  std::optional<Timer> timer_;
  Duration allowed_{};
  HandshakeReader reader_;
  std::optional<Seal> seal_;
  bool connecting_ = false;
};

}  // namespace manyworld::detail
