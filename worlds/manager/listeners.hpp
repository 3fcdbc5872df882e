// A manager's listeners, which worlds on the same address share.
#pragma once

#include <memory>
#include <vector>

#include "core/lock.hpp"
#include "link/listener.hpp"

namespace manyworld::detail {

class ListenerPool;

/// The listeners of one world or acceptor. A socket stays open while any Listeners uses it.
class Listeners {
 public:
  Listeners(std::shared_ptr<ListenerPool> pool, std::vector<Endpoint> endpoints,
            std::vector<std::shared_ptr<Listener>> listeners)
      : pool_(std::move(pool)),
        endpoints_(std::move(endpoints)),
        listeners_(std::move(listeners)) {}
  Listeners(const Listeners&) = delete;
  Listeners& operator=(const Listeners&) = delete;
  ~Listeners();

  /// With the port that was bound, if port 0 was asked for.
  [[nodiscard]] const Endpoint& first() const { return endpoints_.front(); }
  /// Whether `local` is an address that was asked for. A shared socket may listen on more than
  /// those.
  [[nodiscard]] bool covers(const Endpoint& local) const;

 private:
  std::shared_ptr<ListenerPool> pool_;
  std::vector<Endpoint> endpoints_;
  std::vector<std::shared_ptr<Listener>> listeners_;
};

/// Thread-safe. Its calls throw Exception.
class ListenerPool : public std::enable_shared_from_this<ListenerPool> {
 public:
  ListenerPool(std::shared_ptr<ControlLoop> loop, std::weak_ptr<AdmissionHandler> handler,
               std::shared_ptr<Log> log, ListenerSettings settings)
      : loop_(std::move(loop)),
        handler_(std::move(handler)),
        log_(std::move(log)),
        settings_(std::move(settings)) {}

  [[nodiscard]] const ListenerSettings& settings() const noexcept { return settings_; }

  /// For a host that members dial at `address`. It listens there if that is `localhost` or an IP
  /// address of this machine, and otherwise on all interfaces. A name is never looked up: it may be
  /// a Kubernetes Service's, may not resolve yet, or may resolve to loopback on this machine only.
  std::shared_ptr<Listeners> open_for_host(const Address& address);
  /// At exactly this address. It blocks if `host` is a name.
  std::shared_ptr<Listeners> open_at(const std::string& host, std::uint16_t port);
  /// At any port of this IP address.
  std::shared_ptr<Listeners> open_for_member(const Endpoint& local);
  /// At any port, on all interfaces.
  std::shared_ptr<Listeners> open_everywhere();

  [[nodiscard]] std::vector<std::string> addresses() MW_EXCLUDES(mutex_);
  /// Empties `listeners` under the lock. Otherwise another thread could find one of them gone and
  /// try to bind its port, while its socket is still being closed.
  void release(std::vector<std::shared_ptr<Listener>>& listeners) MW_EXCLUDES(mutex_);

 private:
  std::shared_ptr<Listeners> open(const std::vector<Endpoint>& endpoints, std::uint16_t port,
                                  bool share_any_port) MW_EXCLUDES(mutex_);
  std::shared_ptr<Listener> listener_for(const Endpoint& endpoint, bool share_any_port)
      MW_REQUIRES(mutex_);

  std::shared_ptr<ControlLoop> loop_;
  std::weak_ptr<AdmissionHandler> handler_;
  std::shared_ptr<Log> log_;
  const ListenerSettings settings_;

  struct Entry {
    std::weak_ptr<Listener> listener;
    /// It was opened on any free port, so it can serve others who want any port.
    bool any_port;
  };
  Mutex mutex_;
  std::vector<Entry> entries_ MW_GUARDED_BY(mutex_);
};

}  // namespace manyworld::detail
