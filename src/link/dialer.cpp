// One attempt to reach a member: the dialer's side of the handshake.
#include "link/dialer.hpp"

#include <unistd.h>

#include "core/text.hpp"
#include "link/shm_setup.hpp"

namespace manyworld::detail {
namespace {

constexpr int timeouts_for_admit = 5;

class Dial final : public OutgoingExchange {
 public:
  Dial(ControlLoop& loop, Resolver& resolver, DialPlan plan)
      : OutgoingExchange(loop, resolver, plan.target), plan_(std::move(plan)) {}

 private:
  void on_given_up(const Refusal& refusal) override { plan_.on_failed(refusal); }

  void on_answered() override { plan_.on_answered(); }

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
    hello.process_key = process_key();
    hello.profile = plan_.terms.profile;
    hello.encrypts = encrypts();
    ask(hello);
  }

  void on_reply(HandshakePacket packet) override {
    if (auto* welcome = std::get_if<Welcome>(&packet); welcome != nullptr && !welcome_) {
      return on_welcome(std::move(*welcome));
    }
    const auto* admit = std::get_if<Admit>(&packet);
    if (admit == nullptr || !welcome_ || (admit->shm.shared && !shm_link_)) {
      return fail("the handshake went out of order");
    }
    // The peer may have been evicted since its welcome. The next dial sends it the refusal.
    if (plan_.check_peer(welcome_->incarnation)) return fail("it has been evicted");
    Connection connection = conclude(std::move(shm_link_), admit->shm);
    connection.incarnation = welcome_->incarnation;
    connection.pid = welcome_->pid;
    connection.process_key = welcome_->process_key;
    connection.timeout = welcome_->timeout;
    connection.profile = welcome_->profile;
    plan_.on_connected(std::move(connection));
  }

  void on_welcome(Welcome welcome) {
    if (welcome.version < oldest_wire_version || welcome.version > newest_wire_version) {
      return refused(
          {RefusalCode::wire_version,
           cat("it answered in wire version ", welcome.version, ", and this build speaks ",
               oldest_wire_version, " to ", newest_wire_version)});
    }
    if (const std::optional<Refusal> refusal = plan_.check_peer(welcome.incarnation)) {
      if (send(*refusal)) fail("it has been evicted");
      return;
    }
    ShmChoice shm = welcome.shm;
    if (!plan_.terms.shm_veto.empty()) shm = {false, plan_.terms.shm_veto};
    try {
      if (shm.shared) shm_link_ = offer_shared_memory(welcome.ticket, plan_.terms.socket_directory);
    } catch (const OutOfDescriptors& shortage) {
      return fail(shortage.error().cause);
    } catch (const Exception& error) {
      shm = {false, error.error().cause};
    }
    welcome_ = std::move(welcome);
    now_holds(shm_link_ ? 2 : 1);
    // From the confirm on, giving up is a loss to the other side, which may have admitted this one.
    hurry();
    allow(timeouts_for_admit * plan_.target.timeout);
    send(Confirm{shm});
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
