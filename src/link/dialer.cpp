// One attempt to reach a member: the dialer's side of the handshake.
#include "link/dialer.hpp"

#include <unistd.h>

#include "core/text.hpp"
#include "link/shm_setup.hpp"

namespace manyworld::detail {
namespace {

class Dial final : public Call {
 public:
  Dial(ControlLoop& loop, Resolver& resolver, DialPlan plan)
      : Call(loop, resolver, plan.callee), plan_(std::move(plan)) {}

 private:
  void on_given_up(const Refusal& refusal) override { plan_.on_failed(refusal); }

  void on_reached() override {
    shm_link_.reset();
    welcome_.reset();
    Hello hello;
    try {
      hello = plan_.hello(Endpoint::local_of(socket()));
    } catch (const Exception& error) {
      return fail(error.error().cause);
    }
    hello.features = plan_.terms.shm_veto.empty() ? feature_shared_memory : 0;
    hello.timeout = plan_.terms.timeout;
    hello.incarnation = plan_.terms.incarnation;
    hello.pid = getpid();
    hello.profile = plan_.terms.profile;
    hello.to_manager = wanted_manager();
    ask(hello);
  }

  void on_answer(Note note) override {
    if (auto* welcome = std::get_if<Welcome>(&note); welcome != nullptr && !welcome_) {
      return welcomed(std::move(*welcome));
    }
    const auto* admit = std::get_if<Admit>(&note);
    if (admit == nullptr || !welcome_ || (admit->shm.shared && !shm_link_)) {
      return fail("the handshake went out of order");
    }
    // The eviction may have come since the welcome. The next dial tells it so.
    if (plan_.vet(welcome_->incarnation)) return fail("it has been evicted");
    Connection connection = conclude(std::move(shm_link_), admit->shm);
    connection.incarnation = welcome_->incarnation;
    connection.pid = welcome_->pid;
    connection.timeout = welcome_->timeout;
    connection.profile = welcome_->profile;
    plan_.on_connected(std::move(connection));
  }

  void welcomed(Welcome welcome) {
    if (welcome.version < oldest_wire_version || welcome.version > newest_wire_version) {
      return refused(
          {RefusalCode::wire_version,
           cat("it answered in wire version ", welcome.version, ", and this build speaks ",
               oldest_wire_version, " to ", newest_wire_version)});
    }
    if (const std::optional<Refusal> refusal = plan_.vet(welcome.incarnation)) {
      if (send(*refusal)) fail("it has been evicted");
      return;
    }
    ShmChoice shm = welcome.shm;
    if (!plan_.terms.shm_veto.empty()) shm = {false, plan_.terms.shm_veto};
    try {
      if (shm.shared)
        shm_link_ = offer_shared_memory(masked(welcome.ticket), plan_.terms.socket_directory);
    } catch (const Exception& error) {
      shm = {false, error.error().cause};
    }
    welcome_ = std::move(welcome);
    ask(Confirm{shm});
  }

  DialPlan plan_;
  std::optional<Welcome> welcome_;
  std::unique_ptr<Link> shm_link_;
};

}  // namespace

std::shared_ptr<Exchange> dial(ControlLoop& loop, Resolver& resolver, DialPlan plan) {
  auto attempt = std::make_shared<Dial>(loop, resolver, std::move(plan));
  attempt->start();
  return attempt;
}

}  // namespace manyworld::detail
