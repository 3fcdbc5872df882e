// One attempt to reach a member: resolve its name, try every record, and shake hands.
#include "link/dialer.hpp"

#include <unistd.h>

#include <cerrno>

#include "core/text.hpp"
#include "link/shm_setup.hpp"

namespace manyworld::detail {
namespace {

class Dial final : public Exchange {
 public:
  Dial(ControlLoop& loop, DialPlan plan) : Exchange(loop), plan_(std::move(plan)) {}

  void start(Resolver& resolver) {
    reply_ = std::make_shared<Resolver::Reply>([this](const Resolution& resolution) {
      const auto self = shared_from_this();
      records_ = resolution.endpoints;
      failure_.text = resolution.failure;
      try_next();
    });
    resolver.look_up(plan_.address.host, reply_);
  }

 private:
  void try_next() {
    shm_link_.reset();
    welcome_.reset();
    while (next_ < records_.size()) {
      const Endpoint target = records_[next_++].with_port(plan_.address.port.value_or(0));
      Fd fd = Fd::open(
          [&] { return ::socket(target.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
      // The port that the kernel picks for this end may be one that a host is about to listen on.
      const int on = 1;
      if (fd) setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
      if (fd && (connect(fd.get(), target.data(), target.size()) == 0 || errno == EINPROGRESS)) {
        return open(std::move(fd), true, plan_.terms.timeout);
      }
      note_failure(errno_text(errno));
    }
    plan_.on_failed(failure_);
  }

  /// The first record's failure is kept, as it is the likeliest, unless a later one was refused.
  void note_failure(const std::string& reason) {
    if (failure_.text.empty()) failure_.text = reason;
  }

  void on_failure(const std::string& reason) override {
    note_failure(reason);
    try_next();
  }

  void on_connected() override {
    const Endpoint local = Endpoint::local_of(socket());
    // With nobody listening, TCP can connect a socket to itself.
    if (local == Endpoint::remote_of(socket())) return fail(errno_text(ECONNREFUSED));
    Hello hello;
    try {
      hello = plan_.hello(local);
    } catch (const Exception& error) {
      return fail(error.error().cause);
    }
    hello.features = plan_.terms.shm_veto.empty() ? feature_shared_memory : 0;
    hello.timeout = plan_.terms.timeout;
    hello.incarnation = plan_.terms.incarnation;
    hello.pid = getpid();
    hello.profile = plan_.terms.profile;
    allow(plan_.terms.timeout);
    send(hello);
  }

  void on_note(Note note) override {
    if (auto* refusal = std::get_if<Refusal>(&note)) return refused(std::move(*refusal));
    if (auto* welcome = std::get_if<Welcome>(&note); welcome != nullptr && !welcome_) {
      return welcomed(std::move(*welcome));
    }
    const auto* admit = std::get_if<Admit>(&note);
    if (admit == nullptr || !welcome_ || (admit->shm.shared && !shm_link_)) {
      return fail("the handshake went out of order");
    }
    Connection connection = conclude(std::move(shm_link_), admit->shm);
    connection.incarnation = welcome_->incarnation;
    connection.pid = welcome_->pid;
    connection.timeout = welcome_->timeout;
    connection.profile = welcome_->profile;
    plan_.on_connected(std::move(connection));
  }

  void refused(Refusal refusal) {
    close();
    failure_ = std::move(refusal);
    if (failure_.code == RefusalCode::unknown_world) return try_next();
    plan_.on_failed(failure_);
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
      if (shm.shared) shm_link_ = offer_shared_memory(welcome.ticket, plan_.terms.socket_directory);
    } catch (const Exception& error) {
      shm = {false, error.error().cause};
    }
    welcome_ = std::move(welcome);
    allow(plan_.terms.timeout);
    send(Confirm{shm});
  }

  DialPlan plan_;
  std::shared_ptr<Resolver::Reply> reply_;
  std::vector<Endpoint> records_;
  std::size_t next_ = 0;
  Refusal failure_;
  std::optional<Welcome> welcome_;
  std::unique_ptr<Link> shm_link_;
};

}  // namespace

std::shared_ptr<Exchange> dial(ControlLoop& loop, Resolver& resolver, DialPlan plan) {
  auto attempt = std::make_shared<Dial>(loop, std::move(plan));
  attempt->start(resolver);
  return attempt;
}

}  // namespace manyworld::detail
