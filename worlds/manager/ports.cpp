// A manager's listeners, which worlds on the same address share.
#include "worlds/manager/ports.hpp"

#include <algorithm>

#include "link/resolver.hpp"

namespace manyworld::detail {

Doors::~Doors() {
  // Under the lock, so that nobody finds a listener gone while its port is still bound.
  const Lock lock(ports_->mutex_);
  listeners_.clear();
}

bool Doors::lead_to(const Endpoint& local) const {
  return std::ranges::any_of(endpoints_, [&](const Endpoint& door) { return door.covers(local); });
}

std::shared_ptr<Doors> Ports::open_for_host(const Address& address) {
  const std::uint16_t port = address.port.value_or(0);
  std::vector<std::string> choices{"::", "0.0.0.0"};
  if (Endpoint::numeric(address.host, 0) || lowercase(address.host) == "localhost") {
    choices.insert(choices.begin(), address.host);
  }
  for (auto choice = choices.begin();; ++choice) {
    try {
      return open_at(*choice, port);
    } catch (const Exception& error) {
      if (error.code() != Errc::unavailable || choice + 1 == choices.end()) throw;
    }
  }
}

std::shared_ptr<Doors> Ports::open_at(const std::string& host, std::uint16_t port) {
  const Resolution resolution = resolve(host);
  if (resolution.endpoints.empty()) throw_error(Errc::invalid_argument, resolution.failure);
  return open(resolution.endpoints, port, false);
}

std::shared_ptr<Doors> Ports::open_for_member(const Endpoint& local) {
  return open({local}, 0, true);
}

std::shared_ptr<Doors> Ports::open_everywhere() {
  try {
    return open(resolve("::").endpoints, 0, true);
  } catch (const Exception& error) {
    if (error.code() != Errc::unavailable) throw;
    return open(resolve("0.0.0.0").endpoints, 0, true);
  }
}

std::shared_ptr<Doors> Ports::open(const std::vector<Endpoint>& endpoints, std::uint16_t port,
                                   bool share_any_port) {
  auto doors = std::make_shared<Doors>(shared_from_this());
  const bool port_was_chosen = port == 0;
  const Lock lock(mutex_);
  for (const Endpoint& endpoint : endpoints) {
    try {
      doors->listeners_.push_back(listener_for(endpoint.with_port(port), share_any_port));
      port = doors->listeners_.back()->endpoint().port();
      doors->endpoints_.push_back(endpoint.with_port(port));
    } catch (const Exception& error) {
      // One record of a name is enough, if the machine lacks the others.
      const bool opened = !doors->listeners_.empty();
      const bool excusable = error.code() == Errc::unavailable || (port_was_chosen && opened);
      if (!excusable || (!opened && &endpoint == &endpoints.back())) throw;
    }
  }
  return doors;
}

std::shared_ptr<Listener> Ports::listener_for(const Endpoint& endpoint, bool share_any_port) {
  std::erase_if(entries_, [](const Entry& entry) { return entry.listener.expired(); });
  for (const Entry& entry : entries_) {
    auto listener = entry.listener.lock();
    if (!listener || entry.any_port != share_any_port) continue;
    const Endpoint& open = listener->endpoint();
    if (open.covers(share_any_port ? endpoint.with_port(open.port()) : endpoint)) return listener;
  }
  auto listener = Listener::open(endpoint, loop_, doorkeeper_, log_, guard_);
  entries_.push_back({listener, share_any_port});
  return listener;
}

std::vector<std::string> Ports::addresses() {
  const Lock lock(mutex_);
  std::vector<std::string> result;
  for (const Entry& entry : entries_) {
    if (const auto listener = entry.listener.lock()) result.push_back(listener->endpoint().text());
  }
  return result;
}

}  // namespace manyworld::detail
