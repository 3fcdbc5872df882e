// A listening socket, shared by any number of worlds, and the handshakes that it answers.
#pragma once

#include <list>
#include <memory>
#include <variant>

#include "core/log.hpp"
#include "link/exchange.hpp"
#include "manyworld/status.hpp"

namespace manyworld::detail {

using Verdict = std::variant<Terms, Refusal>;

/// What all of a manager's listeners go by.
struct Guard {
  std::optional<Token> token;
  /// Random and no secret. It tells this manager from another that had the same address.
  std::uint64_t id = 0;
  std::size_t max_name_bytes = 0;
  std::size_t max_handshakes = 0;
};

/// Decides who gets in. It is called on the control thread; `local` is the address that was
/// dialled.
class Doorkeeper {
 public:
  virtual ~Doorkeeper() = default;

  /// Changes nothing. It is asked at the hello and again at the confirm.
  virtual Verdict review(const Hello& hello, const Endpoint& local) = 0;
  /// Straight after a `review` that gave Terms.
  virtual void admit(const Hello& hello, const Terms& terms, Connection connection) = 0;
  /// The dialer will not confirm, and says why.
  virtual void rebuffed(const Hello& hello, const Refusal& refusal) = 0;
  /// This one is called on a worker.
  virtual ManagerStatus status() = 0;
};

class Listener : public std::enable_shared_from_this<Listener> {
 public:
  /// Binds at once, on any thread. Throws Exception, with `unavailable` if this machine does not
  /// have the address.
  static std::shared_ptr<Listener> open(const Endpoint& endpoint, std::shared_ptr<ControlLoop> loop,
                                        std::weak_ptr<Doorkeeper> doorkeeper,
                                        std::shared_ptr<Log> log, Guard guard);

  /// With the real port.
  [[nodiscard]] const Endpoint& endpoint() const noexcept { return endpoint_; }

 private:
  class Answer;

  Listener() = default;
  void on_ready();
  void make_room();
  void log_refusal(const Endpoint& remote, const std::string& reason);

  std::shared_ptr<ControlLoop> loop_;
  std::weak_ptr<Doorkeeper> doorkeeper_;
  std::shared_ptr<Log> log_;
  Guard guard_;
  TimePoint next_refusal_log_{};
  /// Each status that is being made or sent holds a copy.
  std::shared_ptr<int> status_seats_ = std::make_shared<int>();
  Endpoint endpoint_;
  Fd socket_;
  std::optional<Watch> watch_;
  std::optional<Timer> retry_;
  bool starved_ = false;
  std::list<std::shared_ptr<Answer>> answers_;  // Oldest first.
};

}  // namespace manyworld::detail
