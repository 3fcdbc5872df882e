// OwnAddress: where the other members reach this one.
#include "worlds/membership/own_address.hpp"

#include "link/interfaces.hpp"

namespace manyworld::detail {

std::vector<Address> addresses_to_publish(const Settings& settings,
                                          const std::optional<Endpoint>& interface,
                                          const Endpoint& endpoint) {
  if (const auto& chosen = settings.advertise_address) {
    return {{chosen->host, chosen->port.value_or(endpoint.port())}};
  }
  std::vector<Endpoint> endpoints;
  if (endpoint.is_wildcard() && !interface) endpoints = addresses_under(endpoint);
  if (endpoints.empty())
    endpoints = {endpoint.is_wildcard() ? interface.value_or(endpoint) : endpoint};
  std::vector<Address> addresses;
  addresses.reserve(endpoints.size());
  for (const Endpoint& each : endpoints) addresses.push_back({each.host(), endpoint.port()});
  return addresses;
}

Endpoint OwnAddress::in_place_of(const Endpoint& local) {
  if (!interface_) return local;
  try {
    if (is_gone(*interface_)) interface_ = interface_address(settings_.options.network_interface);
  } catch (const Exception&) {
    // It has no address for now, and may get the old one back.
    return *interface_;
  }
  return *interface_;
}

std::string OwnAddress::advertise(const Endpoint& local) {
  Endpoint own = in_place_of(local);
  // In the middle of a move only loopback may lead to the host. Keeping the old address means that
  // this member goes on looking for its new one.
  if (own.is_loopback() && has_moved()) own = advertised_from_.value_or(own);
  if (!settings_.listen_address && (!listeners_ || !listeners_->first().has_host_of(own))) {
    listeners_ = pool_->open_for_member(own);
  }
  const Endpoint& endpoint = listeners_->first();
  if (!settings_.listen_address || endpoint.is_wildcard()) advertised_from_ = own;
  Address address{endpoint.is_wildcard() ? own.host() : endpoint.host(), endpoint.port()};
  if (const auto& chosen = settings_.advertise_address) {
    address = {chosen->host, chosen->port ? chosen->port : address.port};
  }
  return address.text();
}

bool OwnAddress::has_moved() const { return advertised_from_ && is_gone(*advertised_from_); }

std::vector<Address> OwnAddress::current_listing() {
  if (interface_) {
    const Endpoint own = in_place_of(*interface_);
    if (!settings_.listen_address && !listeners_->first().has_host_of(own)) {
      listeners_ = pool_->open_for_member(own);
    }
  }
  return addresses_to_publish(settings_, interface_, listeners_->first());
}

}  // namespace manyworld::detail
