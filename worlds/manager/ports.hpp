// A manager's listeners, which worlds on the same address share.
#pragma once

#include <memory>
#include <vector>

#include "core/lock.hpp"
#include "link/listener.hpp"

namespace manyworld::detail {

class Ports;

/// Where one world or acceptor can be reached. The listeners stay open while any Doors uses them.
class Doors {
 public:
  explicit Doors(std::shared_ptr<Ports> ports) : ports_(std::move(ports)) {}
  Doors(const Doors&) = delete;
  Doors& operator=(const Doors&) = delete;
  ~Doors();

  /// With the real port.
  [[nodiscard]] const Endpoint& first() const { return endpoints_.front(); }
  /// A shared listener can be open wider than this world asked for.
  [[nodiscard]] bool lead_to(const Endpoint& local) const;

 private:
  friend class Ports;

  std::shared_ptr<Ports> ports_;
  std::vector<Endpoint> endpoints_;
  std::vector<std::shared_ptr<Listener>> listeners_;
};

/// Thread-safe. Its calls throw Exception.
class Ports : public std::enable_shared_from_this<Ports> {
 public:
  Ports(std::shared_ptr<ControlLoop> loop, std::weak_ptr<Doorkeeper> doorkeeper,
        std::shared_ptr<Log> log, Guard guard)
      : loop_(std::move(loop)),
        doorkeeper_(std::move(doorkeeper)),
        log_(std::move(log)),
        guard_(std::move(guard)) {}

  [[nodiscard]] const Guard& guard() const noexcept { return guard_; }

  /// For a host that members dial at `address`: there if that is plainly this machine's, and
  /// otherwise on all interfaces. A name is never looked up, since it may be a Service's, may not
  /// resolve yet, or may be loopback only here.
  std::shared_ptr<Doors> open_for_host(const Address& address);
  /// Exactly there. It blocks to look up a name.
  std::shared_ptr<Doors> open_at(const std::string& host, std::uint16_t port);
  /// At any port of this IP address.
  std::shared_ptr<Doors> open_for_member(const Endpoint& local);
  /// At any port, on all interfaces.
  std::shared_ptr<Doors> open_everywhere();

  [[nodiscard]] std::vector<std::string> addresses();

 private:
  friend class Doors;

  std::shared_ptr<Doors> open(const std::vector<Endpoint>& endpoints, std::uint16_t port,
                              bool share_any_port);
  std::shared_ptr<Listener> listener_for(const Endpoint& endpoint, bool share_any_port);

  std::shared_ptr<ControlLoop> loop_;
  std::weak_ptr<Doorkeeper> doorkeeper_;
  std::shared_ptr<Log> log_;
  const Guard guard_;

  struct Entry {
    std::weak_ptr<Listener> listener;
    /// Nobody cares which port it has.
    bool any_port;
  };
  Mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace manyworld::detail
