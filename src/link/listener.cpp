// A listening socket, shared by any number of worlds, and the handshakes that it answers.
#include "link/listener.hpp"

#include <unistd.h>

#include <cerrno>

#include "core/text.hpp"
#include "link/shm_setup.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

constexpr Duration hello_timeout = 5s;
constexpr Duration starved_pause = 50ms;
constexpr std::size_t max_handshakes = 2048;

}  // namespace

class Listener::Answer final : public Exchange {
 public:
  explicit Answer(Listener& listener)
      : Exchange(*listener.loop_), listener_(listener.weak_from_this()) {}

  void start(Fd fd, std::list<std::shared_ptr<Answer>>::iterator place) {
    place_ = place;
    local_ = Endpoint::local_of(fd.get());
    open(std::move(fd), false, hello_timeout);
  }

  [[nodiscard]] bool silent_for(Duration duration) const {
    return !hello_ && Clock::now() - accepted_at_ >= duration;
  }

 private:
  // Strays are not logged, since anybody could fill the log with them.
  void on_failure(const std::string& /*reason*/) override { finish(); }

  void finish() {
    close();
    if (const auto listener = std::exchange(listener_, {}).lock()) listener->answers_.erase(place_);
  }

  void on_note(Note note) override {
    const auto listener = listener_.lock();
    const auto doorkeeper = listener ? listener->doorkeeper_.lock() : nullptr;
    if (!doorkeeper) return finish();
    if (auto* hello = std::get_if<Hello>(&note); hello != nullptr && !hello_) {
      hello_ = std::move(*hello);
      if (const std::optional<Terms> terms = review(*doorkeeper)) welcome(*terms);
      return;
    }
    if (const auto* confirm = std::get_if<Confirm>(&note); confirm != nullptr && hello_) {
      if (const std::optional<Terms> terms = review(*doorkeeper)) {
        admit(*doorkeeper, *terms, confirm->shm);
      }
    } else if (const auto* refusal = std::get_if<Refusal>(&note); refusal != nullptr && hello_) {
      doorkeeper->rebuffed(*hello_, *refusal);
    }
    finish();
  }

  /// Sends the refusal, if there is one.
  std::optional<Terms> review(Doorkeeper& doorkeeper) {
    Verdict verdict =
        hello_->version_fits()
            ? doorkeeper.review(*hello_, local_)
            : Refusal{RefusalCode::wire_version,
                      cat("it speaks wire versions ", oldest_wire_version, " to ",
                          newest_wire_version, ", and this member ", hello_->oldest_version, " to ",
                          hello_->newest_version, "; run matching releases of Manyworld")};
    if (auto* terms = std::get_if<Terms>(&verdict)) {
      if (incarnation_ == 0) incarnation_ = terms->incarnation;
      if (incarnation_ == 0) incarnation_ = random_id();
      if (terms->incarnation == 0) terms->incarnation = incarnation_;
      if (terms->incarnation == incarnation_) return std::move(*terms);
      verdict = Refusal{RefusalCode::not_yet, "the world was reopened during the handshake"};
    }
    send(std::get<Refusal>(verdict));
    finish();
    return {};
  }

  void welcome(const Terms& terms) {
    Welcome note;
    note.version = std::min(newest_wire_version, hello_->newest_version);
    note.incarnation = incarnation_;
    note.pid = getpid();
    note.timeout = terms.timeout;
    note.shm.reason = terms.shm_veto;
    note.profile = terms.profile;
    if (terms.shm_veto.empty() && (hello_->features & feature_shared_memory) != 0) {
      try {
        note.ticket = rendezvous_.emplace(terms.socket_directory).ticket();
        note.shm.shared = true;
      } catch (const Exception& error) {
        note.shm.reason = error.error().cause;
      }
    }
    allow(std::max(terms.timeout, hello_timeout));
    send(note);
  }

  void admit(Doorkeeper& doorkeeper, const Terms& terms, ShmChoice shm) {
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
    doorkeeper.admit(*hello_, terms, std::move(connection));
  }

  std::weak_ptr<Listener> listener_;
  std::list<std::shared_ptr<Answer>>::iterator place_;
  TimePoint accepted_at_ = Clock::now();
  Endpoint local_;
  std::optional<Hello> hello_;
  /// Ours, as the welcome gave it.
  std::uint64_t incarnation_ = 0;
  std::optional<Rendezvous> rendezvous_;
};

std::shared_ptr<Listener> Listener::open(const Endpoint& endpoint,
                                         std::shared_ptr<ControlLoop> loop,
                                         std::weak_ptr<Doorkeeper> doorkeeper,
                                         std::shared_ptr<Log> log) {
  Fd fd = Fd::open(
      [&] { return socket(endpoint.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (fd) {
    // Not SO_REUSEPORT, which would let a second host bind beside a frozen one.
    const int on = 1;
    const int off = 0;
    setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (endpoint.family() == AF_INET6) {
      setsockopt(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    }
  }
  if (!fd || bind(fd.get(), endpoint.data(), endpoint.size()) != 0 ||
      listen(fd.get(), SOMAXCONN) != 0) {
    const int error = errno;
    Errc code = errno_code(error, Errc::invalid_argument);
    if (error == EADDRINUSE) code = Errc::address_in_use;
    if (error == EADDRNOTAVAIL || error == EAFNOSUPPORT) code = Errc::unavailable;
    throw_error(code, "cannot listen on ", endpoint.text(), ": ", errno_text(error),
                error == EADDRINUSE ? "; choose another port, or stop what holds this one" : "");
  }

  std::shared_ptr<Listener> listener(new Listener);
  listener->loop_ = std::move(loop);
  listener->doorkeeper_ = std::move(doorkeeper);
  listener->log_ = std::move(log);
  listener->endpoint_ = Endpoint::local_of(fd.get());
  listener->socket_ = std::move(fd);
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
      // The socket stays readable, so watching it would spin. Meanwhile, silent clients give way.
      retry_->arm(deadline_after(starved_pause));
      answers_.remove_if([](const auto& answer) { return answer->silent_for(starved_pause); });
      return;
    }
    if (!fd) continue;
    starved_ = false;
    if (answers_.size() >= max_handshakes) answers_.pop_front();
    const auto place = answers_.insert(answers_.end(), std::make_shared<Answer>(*this));
    (*place)->start(std::move(fd), place);
  }
  watch_->arm(true, false);
}

}  // namespace manyworld::detail
