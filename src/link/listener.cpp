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
/// At most one refusal is logged in this time, or anybody could fill the log.
constexpr Duration refusal_log_interval = 10s;
/// Each query holds a whole status in memory.
constexpr long max_status_queries = 16;
/// It leaves room in a packet for the seal.
constexpr std::size_t status_part_bytes = HandshakeReader::max_packet_bytes - 256;

}  // namespace

class Listener::IncomingExchange final : public Exchange {
 public:
  explicit IncomingExchange(Listener& listener)
      : Exchange(*listener.loop_), listener_(listener.weak_from_this()) {}

  void start(Fd fd, std::list<std::shared_ptr<IncomingExchange>>::iterator place) {
    place_ = place;
    local_ = Endpoint::local_of(fd.get());
    open(std::move(fd), false, hello_timeout);
  }

  [[nodiscard]] bool silent_for(Duration duration) const {
    return !hello_ && !status_permit_ && Clock::now() - accepted_at_ >= duration;
  }

  /// Whether the dialer has proved the token, or without one has said what it wants.
  [[nodiscard]] bool known() const noexcept { return proven_ || hello_ || status_permit_; }

  /// Refuses the dialer when it is not this side's turn. The refusal is unsealed: signatures count
  /// packets, so the dialer would reject one out of turn as a forgery.
  void interrupt(const Refusal& refusal) {
    send_unsealed(refusal);
    finish();
  }

 private:
  void refuse(const Refusal& refusal) {
    proven_ ? send(refusal) : send_unsealed(refusal);
    finish();
  }

  // Broken connections are not logged, since anybody could fill the log with them.
  void on_failure(const std::string& /*reason*/) override { finish(); }

  void finish() {
    close();
    if (const auto listener = std::exchange(listener_, {}).lock())
      listener->exchanges_.erase(place_);
  }

  void on_packet(HandshakePacket packet) override {
    const auto listener = listener_.lock();
    const auto handler = listener ? listener->handler_.lock() : nullptr;
    if (!handler) return finish();
    if (!std::exchange(opened_, true) && !check_first_packet(*listener, packet)) return;
    if (sealed() && !std::exchange(proven_, true)) {
      send(Proof{});
      return;
    }
    if (std::holds_alternative<StatusQuery>(packet) && !hello_) return on_status_query(*listener);
    if (auto* hello = std::get_if<Hello>(&packet); hello != nullptr && !hello_ && !status_permit_) {
      hello_ = std::move(*hello);
      if (const std::optional<Terms> terms = evaluate_hello(*handler)) welcome(*terms);
      return;
    }
    if (const auto* confirm = std::get_if<Confirm>(&packet); confirm != nullptr && hello_) {
      if (const std::optional<Terms> terms = evaluate_hello(*handler)) {
        admit(*handler, *terms, confirm->shm);
      }
    } else if (const auto* refusal = std::get_if<Refusal>(&packet); refusal != nullptr && hello_) {
      handler->on_refused(*hello_, *refusal);
    }
    finish();
  }

  /// Returns true if the caller should handle this packet. Otherwise it has been answered here,
  /// with a challenge or a refusal that reveals nothing about the manager's worlds.
  bool check_first_packet(Listener& listener, const HandshakePacket& packet) {
    const ListenerSettings& settings = listener.settings_;
    const auto* hello = std::get_if<Hello>(&packet);
    const auto* request = std::get_if<ChallengeRequest>(&packet);
    std::uint64_t wanted = hello != nullptr ? hello->to_manager : 0;
    if (request != nullptr) wanted = request->to_manager;

    if (hello == nullptr && request == nullptr && !std::holds_alternative<StatusQuery>(packet)) {
      finish();
    } else if (hello != nullptr && !hello->version_fits()) {
      refuse({RefusalCode::wire_version,
              cat("it speaks wire versions ", oldest_wire_version, " to ", newest_wire_version,
                  ", and this member ", hello->oldest_version, " to ", hello->newest_version,
                  "; run matching releases of Manyworld")});
    } else if (wanted != 0 && wanted != settings.id) {
      refuse({RefusalCode::unknown_world, "the process that published this address is gone"});
    } else if (request == nullptr && settings.token) {
      deny("it requires a token, and none was given");
    } else if (request != nullptr && !settings.token) {
      deny("it has no token, so it cannot prove the one that was given");
    } else if (request != nullptr) {
      const Challenge challenge{make_nonce()};
      if (send(challenge)) {
        seal_with({*settings.token, Seal::Side::listener, request->nonce, challenge.nonce});
      }
    } else {
      return true;
    }
    return false;
  }

  void on_unproven(const HandshakePacket& /*packet*/) override {
    proven_ = false;
    deny("wrong token");
  }

  void deny(const std::string& reason) {
    if (const auto listener = listener_.lock()) {
      listener->log_refusal(Endpoint::remote_of(socket()), reason);
    }
    refuse({RefusalCode::unauthorized,
            reason + "; give both sides the same token, as in MANYWORLD_TOKEN"});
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
    packet.version = std::min(newest_wire_version, hello_->newest_version);
    packet.incarnation = incarnation_;
    packet.pid = getpid();
    packet.timeout = terms.timeout;
    packet.shm.reason = terms.shm_veto;
    packet.profile = terms.profile;
    if (terms.shm_veto.empty() && (hello_->features & feature_shared_memory) != 0) {
      try {
        packet.ticket = masked(rendezvous_.emplace(terms.socket_directory).ticket());
        packet.shm.shared = true;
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
    } catch (const Exception& error) {
      shm = {false, error.error().cause};
    }
    rendezvous_.reset();
    if (!send(Admit{shm})) return;
    Connection connection = conclude(std::move(shm_link), shm);
    connection.incarnation = hello_->incarnation;
    connection.pid = hello_->pid;
    connection.timeout = hello_->timeout;
    connection.profile = hello_->profile;
    handler.admit(*hello_, terms, std::move(connection));
  }

  std::weak_ptr<Listener> listener_;
  std::list<std::shared_ptr<IncomingExchange>>::iterator place_;
  TimePoint accepted_at_ = Clock::now();
  Endpoint local_;
  bool opened_ = false;
  bool proven_ = false;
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
  if (!listener->settings_.token && !endpoint.is_loopback()) {
    listener->log_->write(LogLevel::warning, "listening on ", listener->endpoint_.text(),
                          " without a token, so whoever can reach it can join its worlds and read "
                          "their status; set MANYWORLD_TOKEN");
  }
  const Job on_ready = weakly(listener->weak_from_this(), &Listener::on_ready);
  listener->retry_.emplace(*listener->loop_, on_ready);
  listener->watch_.emplace(*listener->loop_, listener->socket_.get(), on_ready).arm(true, false);
  return listener;
}

void Listener::on_ready() {
  constexpr int batch = 32;
  for (int i = 0; i < batch; ++i) {
    Fd fd = Fd::open(
        [&] { return accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    if (!fd && errno == EAGAIN) break;
    if (!fd && errno_code(errno, Errc::internal) == Errc::resource_exhausted) {
      const std::string cause = errno_text(errno);
      if (!std::exchange(starved_, true)) {
        log_->write(LogLevel::warning, "cannot accept on ", endpoint_.text(), ": ", cause,
                    "; newcomers wait");
      }
      // The socket stays readable, so watching it would spin. Meanwhile, close the connections that
      // have sent nothing, to free their descriptors.
      retry_->arm(deadline_after(starved_pause));
      exchanges_.remove_if([](const auto& each) { return each->silent_for(starved_pause); });
      return;
    }
    if (!fd) continue;
    starved_ = false;
    if (exchanges_.size() >= settings_.max_handshakes) drop_oldest_exchange();
    const auto place =
        exchanges_.insert(exchanges_.end(), std::make_shared<IncomingExchange>(*this));
    (*place)->start(std::move(fd), place);
  }
  watch_->arm(true, false);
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
