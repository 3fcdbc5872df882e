// The start of every outgoing connection: resolve the target, try each of its IP addresses, and
// find out whether what answers may be trusted.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "link/exchange.hpp"
#include "link/lookup.hpp"

namespace manyworld::detail {

struct DialTarget {
  Address address{};
  /// In place of the address.
  std::optional<Lookup> lookup{};
  Security security{};
  /// The limit on connecting, and on each reply.
  Duration timeout{};
  /// The last listing that was found. Attempts share it, and use it when the lookup fails.
  std::shared_ptr<Resolution> last_listing{};
  std::string socket_directory{};
};

/// For the control thread only. Dropping it gives the attempt up.
class OutgoingExchange : public Exchange {
 public:
  OutgoingExchange(ControlLoop& loop, Resolver& resolver, DialTarget target);

  void start();

 protected:
  /// An address has accepted the connection, and what answers there may be trusted. If that
  /// connection fails, this is called again for the next address.
  virtual void on_reached() = 0;
  /// A listener has answered, though perhaps only to refuse. It may be called more than once.
  virtual void on_answered() {}
  /// Any packet but a refusal.
  virtual void on_reply(HandshakePacket packet) = 0;
  /// No address is left to try. A failure that is not the peer's refusal has the code `not_yet`.
  virtual void on_given_up(const Refusal& refusal) = 0;

  /// Sends a packet, and allows the usual time for the answer.
  bool ask(const HandshakePacket& packet);
  void refused(Refusal refusal);

 private:
  void look_up();
  void on_resolved(const Resolution& resolution);
  void try_next();
  /// `text`, and for a listing, which of its addresses that is about.
  [[nodiscard]] std::string located(const std::string& text) const;

  void on_connected() override;
  void on_invited();
  void on_secured() override { on_reached(); }
  void on_packet(HandshakePacket packet) override;
  void on_unproven(const HandshakePacket& packet) override;
  void on_failure(const std::string& reason) override;

  Resolver& resolver_;
  DialTarget target_;
  std::shared_ptr<Resolver::Reply> reply_;
  std::optional<Timer> lookup_timer_;
  bool resolved_ = false;
  Resolution records_;
  std::size_t next_ = 0;
  Refusal failure_;
  /// From the opening until its answer.
  std::optional<LocalityProbe> probe_;
};

}  // namespace manyworld::detail
