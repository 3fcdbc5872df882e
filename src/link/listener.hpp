// A listening socket, shared by any number of worlds, and the handshakes that it answers.
#pragma once

#include <list>
#include <memory>
#include <variant>

#include "core/log.hpp"
#include "link/exchange.hpp"

namespace manyworld::detail {

using Verdict = std::variant<Terms, Refusal>;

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
};

class Listener : public std::enable_shared_from_this<Listener> {
 public:
  /// Binds at once, on any thread. Throws Exception, with `unavailable` if this machine does not
  /// have the address.
  static std::shared_ptr<Listener> open(const Endpoint& endpoint, std::shared_ptr<ControlLoop> loop,
                                        std::weak_ptr<Doorkeeper> doorkeeper,
                                        std::shared_ptr<Log> log);

  /// With the real port.
  [[nodiscard]] const Endpoint& endpoint() const noexcept { return endpoint_; }

 private:
  class Answer;

  Listener() = default;
  void on_ready();

  std::shared_ptr<ControlLoop> loop_;
  std::weak_ptr<Doorkeeper> doorkeeper_;
  std::shared_ptr<Log> log_;
  Endpoint endpoint_;
  Fd socket_;
  std::optional<Watch> watch_;
  std::optional<Timer> retry_;
  bool starved_ = false;
  std::list<std::shared_ptr<Answer>> answers_;  // Oldest first.
};

}  // namespace manyworld::detail
