// OwnAddress: where the other members reach this one, also after its machine's address has changed.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "worlds/manager/listeners.hpp"
#include "worlds/runtime/context.hpp"

namespace manyworld::detail {

/// Where members can dial a host that has a lookup and listens at `endpoint`. `interface` is the
/// address of its `network_interface`.
std::vector<Address> addresses_to_publish(const Settings& settings,
                                          const std::optional<Endpoint>& interface,
                                          const Endpoint& endpoint);

/// One per world, under the world's mutex.
class OwnAddress {
 public:
  /// `listeners` is null if this member has not had to listen yet.
  OwnAddress(const Settings& settings, std::shared_ptr<ListenerPool> pool,
             std::shared_ptr<Listeners> listeners)
      : settings_(settings), pool_(std::move(pool)), listeners_(std::move(listeners)) {}

  [[nodiscard]] bool listens_at(const Endpoint& local) const {
    return listeners_ && listeners_->covers(local);
  }
  [[nodiscard]] const std::shared_ptr<Listeners>& listeners() const { return listeners_; }
  void stop_listening() { listeners_.reset(); }

  /// The address of `network_interface`, or without one the `local` end of a connection.
  [[nodiscard]] Endpoint in_place_of(const Endpoint& local);
  /// For a member that reaches the host from `local`: listens, and returns where higher ranks are
  /// to dial. Throws Exception.
  std::string advertise(const Endpoint& local);
  /// Whether what `advertise` returned was made from an address that this machine no longer has.
  [[nodiscard]] bool has_moved() const;
  /// For a host with a lookup: what it should publish now. Throws Exception.
  std::vector<Address> current_listing();

 private:
  const Settings& settings_;
  std::shared_ptr<ListenerPool> pool_;
  std::shared_ptr<Listeners> listeners_;
  std::optional<Endpoint> interface_ = settings_.interface;
  std::optional<Endpoint> advertised_from_;
};

}  // namespace manyworld::detail
