// A manager's listeners, which worlds on the same address share.
#include "worlds/manager/listeners.hpp"

#include <algorithm>

#include "link/resolver.hpp"

namespace manyworld::detail {

Listeners::~Listeners() { pool_->release(listeners_); }

bool Listeners::covers(const Endpoint& local) const {
  return std::ranges::any_of(endpoints_, [&](const Endpoint& each) { return each.covers(local); });
}

std::shared_ptr<Listeners> ListenerPool::open_for_host(const Address& address) {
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

std::shared_ptr<Listeners> ListenerPool::open_at(const std::string& host, std::uint16_t port) {
  const Resolution resolution = resolve(host);
  if (resolution.endpoints.empty()) throw_error(Errc::invalid_argument, resolution.failure);
  return open(resolution.endpoints, port, false);
}

std::shared_ptr<Listeners> ListenerPool::open_for_member(const Endpoint& local) {
  return open({local}, 0, true);
}

std::shared_ptr<Listeners> ListenerPool::open_everywhere() {
  try {
    return open(resolve("::").endpoints, 0, true);
  } catch (const Exception& error) {
    if (error.code() != Errc::unavailable) throw;
    return open(resolve("0.0.0.0").endpoints, 0, true);
  }
}

std::shared_ptr<Listeners> ListenerPool::open(const std::vector<Endpoint>& endpoints,
                                              std::uint16_t port, bool share_any_port) {
  const bool port_was_chosen = port == 0;
  const Lock lock(mutex_);
  std::vector<Endpoint> bound;
  std::vector<std::shared_ptr<Listener>> listeners;
  for (const Endpoint& endpoint : endpoints) {
    try {
      listeners.push_back(listener_for(endpoint.with_port(port), share_any_port));
      port = listeners.back()->endpoint().port();
      bound.push_back(endpoint.with_port(port));
    } catch (const Exception& error) {
      // A name may resolve to several addresses. Skip those that this machine does not have, as
      // long as one works.
      const bool any_open = !listeners.empty();
      const bool excusable = error.code() == Errc::unavailable || (port_was_chosen && any_open);
      if (!excusable || (!any_open && &endpoint == &endpoints.back())) throw;
    }
  }
  return std::make_shared<Listeners>(shared_from_this(), std::move(bound), std::move(listeners));
}

void ListenerPool::release(std::vector<std::shared_ptr<Listener>>& listeners) {
  const Lock lock(mutex_);
  listeners.clear();
}

std::shared_ptr<Listener> ListenerPool::listener_for(const Endpoint& endpoint,
                                                     bool share_any_port) {
  std::erase_if(entries_, [](const Entry& entry) { return entry.listener.expired(); });
  for (const Entry& entry : entries_) {
    auto listener = entry.listener.lock();
    if (!listener || entry.any_port != share_any_port) continue;
    const Endpoint& open = listener->endpoint();
    if (open.covers(share_any_port ? endpoint.with_port(open.port()) : endpoint)) return listener;
  }
  auto listener = Listener::open(endpoint, loop_, handler_, log_, settings_);
  entries_.push_back({listener, share_any_port});
  return listener;
}

std::vector<std::string> ListenerPool::addresses() {
  const Lock lock(mutex_);
  std::vector<std::string> result;
  for (const Entry& entry : entries_) {
    if (const auto listener = entry.listener.lock()) result.push_back(listener->endpoint().text());
  }
  return result;
}

}  // namespace manyworld::detail
