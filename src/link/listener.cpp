// A listening socket, shared by any number of worlds, and the handshakes that it answers.
#include "link/listener.hpp"
#include "link/listening_socket.hpp"

#include <unistd.h>

#include <cerrno>

#include "core/text.hpp"
#include "link/shm_setup.hpp"
#include "link/status_codec.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

constexpr Duration hello_timeout = 5s;
constexpr Duration starved_pause = 50ms;
/// While descriptors are short, a dialer has only this long for its opening, and for its hello.
constexpr Duration starved_opening_timeout = 100ms;
constexpr Duration starved_hello_timeout = 1s;
/// At most one refusal is logged in this time, or anybody could fill the log.
constexpr Duration refusal_log_interval = 10s;
/// Each query holds a whole status in memory.
constexpr long max_status_queries = 16;
constexpr std::string_view same_token_advice =
    "; give both sides the same token, as in MANYWORLD_TOKEN";
/// It leaves room in a packet for the seal.
constexpr std::size_t status_part_bytes = HandshakeReader::max_packet_bytes - 256;

}  // namespace

class Listener::IncomingExchange final : public Exchange {
 public:
  IncomingExchange(Listener& listener, std::shared_ptr<int> margin_permit)
      : Exchange(*listener.loop_, listener.settings_.security),
        listener_(listener.weak_from_this()),
        margin_permit_(std::move(margin_permit)) {}

  void start(Fd fd, std::list<std::shared_ptr<IncomingExchange>>::iterator place) {
    place_ = place;
    local_ = Endpoint::local_of(fd.get());
    open(std::move(fd), false, hello_timeout);
  }

  [[nodiscard]] Duration age() const { return Clock::now() - accepted_at_; }
  /// Whether to close it when descriptors are short.
  [[nodiscard]] bool dawdles() const {
    if (known() || age() < (opening_ ? starved_hello_timeout : starved_opening_timeout))
      return false;
    // What it has sent may only be waiting for this side's turn.
    char next = 0;
    return recv(socket(), &next, 1, MSG_PEEK) <= 0;
  }

  /// Whether the dialer has been let far enough to say what it wants.
  [[nodiscard]] bool known() const noexcept { return hello_ || status_permit_; }

  /// Refuses the dialer when it is not this side's turn, or in words that it can read with no key.
  void interrupt(const Refusal& refusal) {
    send_unsealed(refusal);
    finish();
  }

 private:
  void refuse(const Refusal& refusal) {
    send(refusal);
    finish();
  }

  // Broken connections are not logged, since anybody could fill the log with them.
  void on_failure(const std::string& /*reason*/) override { finish(); }

  void finish() {
    close();
    const auto listener = std::exchange(listener_, {}).lock();
    if (!listener) return;
    if (listener->starved_) listener->retry_->arm(Clock::now());
    listener->exchanges_.erase(place_);
  }

  void on_packet(HandshakePacket packet) override {
    const auto listener = listener_.lock();
    const auto handler = listener ? listener->handler_.lock() : nullptr;
    if (!handler) return finish();
    if (!opening_) return on_opening(*listener, *handler, packet);
    if (visit_) return on_visit_answered(std::move(packet));
    if (std::holds_alternative<StatusQuery>(packet) && !hello_) return on_status_query(*listener);
    if (auto* hello = std::get_if<Hello>(&packet); hello != nullptr && !hello_ && !status_permit_) {
      hello_ = std::move(*hello);
      const std::optional<Terms> terms = evaluate_hello(*handler);
      if (!terms) return;
      const std::optional<Refusal> no_room = handler->check_room(*hello_);
      return no_room ? refuse(*no_room) : welcome(*terms);
    }
    if (const auto* confirm = std::get_if<Confirm>(&packet); confirm != nullptr && hello_) {
      // A session with a dialer that has given up would only be reported as lost.
      if (has_hung_up()) return finish();
      if (const std::optional<Terms> terms = evaluate_hello(*handler)) {
        admit(*handler, *terms, confirm->shm);
      }
    } else if (const auto* refusal = std::get_if<Refusal>(&packet); refusal != nullptr && hello_) {
      handler->on_refused(*hello_, *refusal);
    }
    finish();
  }

  /// No answer to it reveals anything about the manager's worlds.
  void on_opening(Listener& listener, AdmissionHandler& handler, const HandshakePacket& packet) {
    const auto* opening = std::get_if<Opening>(&packet);
    if (opening == nullptr) return finish();
    opening_ = *opening;
    if (!opening->version_fits()) {
      return refuse({RefusalCode::wire_version,
                     cat("it speaks wire versions ", oldest_wire_version, " to ",
                         newest_wire_version, ", and this member ", opening->oldest_version, " to ",
                         opening->newest_version, "; run matching releases of Manyworld")});
    }
    if (opening->to_manager != 0 && opening->to_manager != listener.settings_.id) {
      return refuse(
          {RefusalCode::unknown_world, "the process that published this address is gone"});
    }
    if (opening->has_token != security().token_key.has_value()) {
      return deny(cat(opening->has_token
                          ? "it has no token, so it cannot prove the one that was given"
                          : "it requires a token, and none was given",
                      same_token_advice));
    }
    try {
      visit_.emplace(opening->probe,
                     opening->probe.also_in_directory ? handler.socket_directories()
                                                      : std::vector<std::string>(),
                     socket());
    } catch (const Exception& shortage) {
      return refuse({RefusalCode::busy, shortage.error().cause});
    }
    if (const std::optional<std::string> objection = security().objection_to(visit_->owner())) {
      // A local dialer that has given up, as on a frozen host, has taken its probe with it.
      return has_hung_up() ? finish() : deny(*objection);
    }
    now_holds(visit_->holds_descriptor() ? 2 : 1);
    send(Invitation{});
  }

  [[nodiscard]] bool has_hung_up() const {
    char next = 0;
    return recv(socket(), &next, 1, MSG_PEEK) == 0;
  }

  void on_visit_answered(HandshakePacket packet) {
    const Locality locality = visit_->conclude(socket());
    visit_.reset();
    now_holds(1);
    const auto* refusal = std::get_if<Refusal>(&packet);
    if (refusal != nullptr) return deny(cat("it will not talk to this process: ", refusal->text));
    if (const std::optional<std::string> objection = security().objection_to(locality.peer)) {
      return deny(*objection);
    }
    try {
      secure(TlsSession::Side::listener, locality);
    } catch (const Exception& shortage) {
      return refuse({RefusalCode::busy, shortage.error().cause});
    }
    deliver(std::move(packet));
  }

  void on_unproven(const HandshakePacket& /*packet*/) override {
    if (!security().token_key) return finish();
    deny(cat("wrong token", tls_remark(), same_token_advice));
  }

  void deny(const std::string& reason) {
    if (const auto listener = listener_.lock()) {
      listener->log_refusal(Endpoint::remote_of(socket()), reason);
    }
    interrupt({RefusalCode::unauthorized, reason});
  }

  void on_status_query(Listener& listener) {
    if (status_) return send_status_part();
    if (status_permit_) return finish();
    if (listener.status_permits_.use_count() > max_status_queries) {
      return refuse({RefusalCode::busy,
                     cat("it is answering ", max_status_queries, " status queries already")});
    }
    status_permit_ = listener.status_permits_;
    // A status of thousands of worlds takes too long for the control thread.
    run_on_worker(
        [weak = std::weak_ptr(std::static_pointer_cast<IncomingExchange>(shared_from_this())),
         weak_handler = listener.handler_, control = listener.loop_, permit = status_permit_] {
          try {
            const auto handler = weak_handler.lock();
            if (!handler) return;
            control->post([weak, bytes = encode_status(handler->status())]() mutable {
              const auto self = weak.lock();
              if (!self) return;
              self->status_ = std::move(bytes);
              self->send_status_part();
            });
          } catch (const std::bad_alloc&) {
            // The exchange runs into its deadline.
          }
        });
  }

  void send_status_part() {
    StatusPart part{false, status_->substr(status_sent_, status_part_bytes)};
    status_sent_ += part.bytes.size();
    part.last = status_sent_ == status_->size();
    allow(hello_timeout);
    if (send(part) && part.last) finish();
  }

  /// Asks the handler. If that refuses, it sends the refusal and returns nothing.
  std::optional<Terms> evaluate_hello(AdmissionHandler& handler) {
    HelloReply reply = handler.evaluate_hello(*hello_, local_);
    if (auto* terms = std::get_if<Terms>(&reply)) {
      if (incarnation_ == 0) incarnation_ = terms->incarnation;
      if (incarnation_ == 0) incarnation_ = random_id();
      if (terms->incarnation == 0) terms->incarnation = incarnation_;
      if (terms->incarnation == incarnation_) return std::move(*terms);
      reply = Refusal{RefusalCode::not_yet, "the world was reopened during the handshake"};
    }
    refuse(std::get<Refusal>(reply));
    return {};
  }

  void welcome(const Terms& terms) {
    Welcome packet;
    packet.version = std::min(newest_wire_version, opening_->newest_version);
    packet.incarnation = incarnation_;
    packet.pid = getpid();
    packet.process_key = process_key();
    packet.timeout = terms.timeout;
    packet.shm.reason = terms.shm_veto;
    packet.profile = terms.profile;
    if (terms.shm_veto.empty() && (hello_->features & feature_shared_memory) != 0) {
      try {
        packet.ticket = rendezvous_.emplace(terms.socket_directory).ticket();
        packet.shm.shared = true;
        now_holds(2);
      } catch (const OutOfDescriptors& shortage) {
        return refuse({RefusalCode::busy, shortage.error().cause});
      } catch (const Exception& error) {
        packet.shm.reason = error.error().cause;
      }
    }
    allow(std::max(terms.timeout, hello_timeout));
    send(packet);
  }

  void admit(AdmissionHandler& handler, const Terms& terms, ShmChoice shm) {
    std::unique_ptr<Link> shm_link;
    try {
      if (shm.shared && !rendezvous_) return;
      if (shm.shared) shm_link = take_shared_memory(*rendezvous_);
    } catch (const OutOfDescriptors& shortage) {
      return refuse({RefusalCode::busy, shortage.error().cause});
    } catch (const Exception& error) {
      shm = {false, error.error().cause};
    }
    rendezvous_.reset();
    if (!shm.shared && hello_->encrypts != encrypts()) {
      return deny(cat(encrypts() ? "it encrypts its links, and the dialer does not"
                                 : "it does not encrypt its links, and the dialer does",
                      "; give both sides the same MANYWORLD_ENCRYPT"));
    }
    if (!send(Admit{shm})) return;
    Connection connection = conclude(std::move(shm_link), shm);
    connection.incarnation = hello_->incarnation;
    connection.pid = hello_->pid;
    connection.process_key = hello_->process_key;
    connection.timeout = hello_->timeout;
    connection.profile = hello_->profile;
    handler.admit(*hello_, terms, std::move(connection));
  }

  std::weak_ptr<Listener> listener_;
  std::shared_ptr<int> margin_permit_;
  std::list<std::shared_ptr<IncomingExchange>>::iterator place_;
  TimePoint accepted_at_ = Clock::now();
  Endpoint local_;
  std::optional<Opening> opening_;
  /// From the invitation until its answer.
  std::optional<LocalityVisit> visit_;
  std::shared_ptr<int> status_permit_;
  std::optional<std::string> status_;
  std::size_t status_sent_ = 0;
  std::optional<Hello> hello_;
  /// This side's incarnation, as sent in the welcome.
  std::uint64_t incarnation_ = 0;
  std::optional<Rendezvous> rendezvous_;
};

std::shared_ptr<Listener> Listener::open(const Endpoint& endpoint,
                                         std::shared_ptr<ControlLoop> loop,
                                         std::weak_ptr<AdmissionHandler> handler,
                                         std::shared_ptr<Log> log, ListenerSettings settings) {
  Fd fd = listening_socket(endpoint);
  std::shared_ptr<Listener> listener(new Listener);
  listener->loop_ = std::move(loop);
  listener->handler_ = std::move(handler);
  listener->log_ = std::move(log);
  listener->endpoint_ = Endpoint::local_of(fd.get());
  listener->settings_ = std::move(settings);
  listener->socket_ = std::move(fd);
  if (listener->settings_.security.allow_strangers && !endpoint.is_loopback()) {
    listener->log_->write(LogLevel::warning, "listening on ", listener->endpoint_.text(),
                          " with allow_strangers, so whoever can reach it can join its worlds and "
                          "read their status");
  }
  const Job on_ready = weakly(listener->weak_from_this(), &Listener::on_ready);
  listener->retry_.emplace(*listener->loop_, on_ready);
  listener->watch_.emplace(*listener->loop_, listener->socket_.get(), on_ready).arm(true, false);
  return listener;
}

void Listener::on_ready() {
  constexpr int batch = 32;
  starved_ = false;
  for (int i = 0; i < batch; ++i) {
    const bool has_room = settings_.descriptors.has_room(descriptors_per_handshake);
    if (!has_room && !may_use_margin()) return wait_for_descriptors();
    Fd fd = Fd::open(
        [&] { return accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    if (!fd && errno == EAGAIN) break;
    if (!fd && errno_code(errno, Errc::internal) == Errc::resource_exhausted) {
      const std::string cause = errno_text(errno);
      if (Clock::now() >= next_starved_log_) {
        next_starved_log_ = deadline_after(refusal_log_interval);
        log_->write(LogLevel::warning, "cannot accept on ", endpoint_.text(), ": ", cause,
                    "; newcomers wait");
      }
      return wait_for_descriptors();
    }
    if (!fd) continue;
    try {
      if (exchanges_.size() >= settings_.max_handshakes) drop_oldest_exchange();
      const auto place = exchanges_.insert(
          exchanges_.end(),
          std::make_shared<IncomingExchange>(*this, has_room ? nullptr : margin_permits_));
      (*place)->start(std::move(fd), place);
    } catch (const std::bad_alloc&) {
      return wait_for_descriptors();
    }
  }
  watch_->arm(true, false);
}

// A crowd of handshakes gives descriptors back as it goes through, so that is waited for. Otherwise
// newcomers would be refused for whom there is room a moment later.
bool Listener::may_use_margin() const {
  const std::size_t most = DescriptorBudget::handshakes_in_margin();
  if (static_cast<std::size_t>(margin_permits_.use_count()) > most) return false;
  if (exchanges_.size() < most) return true;
  return (*std::prev(exchanges_.end(), static_cast<std::ptrdiff_t>(most)))->age() >=
         starved_hello_timeout;
}

// The socket stays readable, so watching it would spin.
void Listener::wait_for_descriptors() {
  starved_ = true;
  retry_->arm(deadline_after(starved_pause));
  if (Clock::now() < next_sweep_) return;
  next_sweep_ = deadline_after(starved_pause);
  if (exchanges_.remove_if([](const auto& each) { return each->dawdles(); }) != 0) {
    retry_->arm(Clock::now());
  }
}

// Refusing the new connection instead would let a few idle ones keep every member out.
void Listener::drop_oldest_exchange() {
  const auto stranger = std::ranges::find(exchanges_, false, &IncomingExchange::known);
  const std::shared_ptr<IncomingExchange> oldest =
      stranger != exchanges_.end() ? *stranger : exchanges_.front();
  oldest->interrupt({RefusalCode::busy, cat("it has max_handshakes (", settings_.max_handshakes,
                                            ") half-finished handshakes already")});
}

void Listener::log_refusal(const Endpoint& remote, const std::string& reason) {
  if (Clock::now() < next_refusal_log_) return;
  next_refusal_log_ = deadline_after(refusal_log_interval);
  log_->write(LogLevel::warning, "the listener on ", endpoint_.text(), " refused ", remote.text(),
              ": ", reason);
}

}  // namespace manyworld::detail
