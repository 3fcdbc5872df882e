// A listening socket, shared by any number of worlds, and the handshakes that it answers.
#pragma once

#include <list>
#include <memory>
#include <variant>

#include "core/log.hpp"
#include "link/exchange.hpp"
#include "manyworld/status.hpp"

namespace manyworld::detail {

using HelloReply = std::variant<Terms, Refusal>;

/// The same for all of a manager's listeners.
struct ListenerSettings {
  Security security;
  /// Random and no secret. It tells this manager from another that had the same address.
  std::uint64_t id = 0;
  std::size_t max_name_bytes = 0;
  std::size_t max_handshakes = 0;
  DescriptorBudget descriptors{};
};

/// Decides who gets in. It is called on the control thread; `local` is the address that was
/// dialled.
class AdmissionHandler {
 public:
  virtual ~AdmissionHandler() = default;

  /// Whether to admit the dialer. It admits nobody yet, and is called twice: at the hello and at
  /// the confirm.
  virtual HelloReply evaluate_hello(const Hello& hello, const Endpoint& local) = 0;
  /// A refusal if there are no descriptors for the dialer. It is called once, before the welcome.
  virtual std::optional<Refusal> check_room(const Hello& hello) = 0;
  /// Called straight after an `evaluate_hello` that returned Terms.
  virtual void admit(const Hello& hello, const Terms& terms, Connection connection) = 0;
  /// The dialer has read the welcome and refused this side, for instance because it has evicted it.
  virtual void on_refused(const Hello& hello, const Refusal& refusal) = 0;
  /// Those of all its worlds, since a dialer does not name its world before it is trusted.
  virtual std::vector<std::string> socket_directories() = 0;
  /// This one is called on a worker.
  virtual ManagerStatus status() = 0;
};

class Listener : public std::enable_shared_from_this<Listener> {
 public:
  /// Binds at once, on any thread. Throws Exception, with `unavailable` if this machine does not
  /// have the address.
  static std::shared_ptr<Listener> open(const Endpoint& endpoint, std::shared_ptr<ControlLoop> loop,
                                        std::weak_ptr<AdmissionHandler> handler,
                                        std::shared_ptr<Log> log, ListenerSettings settings);

  /// With the real port.
  [[nodiscard]] const Endpoint& endpoint() const noexcept { return endpoint_; }

 private:
  class IncomingExchange;

  Listener() = default;
  void on_ready();
  /// Whether a connection may be taken although only the margin has descriptors for it.
  [[nodiscard]] bool may_use_margin() const;
  /// Leaves the connections in the kernel's queue until a handshake ends, or for a moment.
  void wait_for_descriptors();
  void drop_oldest_exchange();
  void log_refusal(const Endpoint& remote, const std::string& reason);

  std::shared_ptr<ControlLoop> loop_;
  std::weak_ptr<AdmissionHandler> handler_;
  std::shared_ptr<Log> log_;
  ListenerSettings settings_;
  TimePoint next_refusal_log_{};
  /// Each status query in progress holds a copy, so the use count is their number.
  std::shared_ptr<int> status_permits_ = std::make_shared<int>();
  /// Likewise for the handshakes that live on the margin.
  std::shared_ptr<int> margin_permits_ = std::make_shared<int>();
  Endpoint endpoint_;
  Fd socket_;
  std::optional<FdWatch> watch_;
  std::optional<Timer> retry_;
  TimePoint next_starved_log_{};
  TimePoint next_sweep_{};
  bool starved_ = false;
  std::list<std::shared_ptr<IncomingExchange>> exchanges_;  // Oldest first.
};

}  // namespace manyworld::detail
