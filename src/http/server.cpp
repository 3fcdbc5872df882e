// The HTTP server's thread, which polls the listening socket and all the clients.
#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <cerrno>
#include <list>
#include <mutex>
#include <system_error>
#include <vector>

#include "core/text.hpp"
#include "core/workers.hpp"
#include "http/messages.hpp"
#include "link/listening_socket.hpp"
#include "link/resolver.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

/// One more drops the oldest, so idle clients can neither keep a probe out nor use up the
/// program's descriptors.
constexpr std::size_t max_clients = 64;
/// Fewer than `max_clients`, so that a client is polled several times before it is the oldest.
constexpr int accepts_per_poll = 8;
/// For sending the request and reading the response.
constexpr Duration time_per_client = 30s;
/// After a lack of memory or descriptors.
constexpr Duration shortage_pause = 20ms;

class HttpClient {
 public:
  explicit HttpClient(Fd socket) : socket_(std::move(socket)) {}

  [[nodiscard]] TimePoint deadline() const { return deadline_; }
  [[nodiscard]] pollfd interest() const {
    return {socket_.get(), static_cast<short>(phase_ == Phase::writing ? POLLOUT : POLLIN), 0};
  }

  /// Does what can be done without waiting. False once the connection is finished.
  bool advance(const HttpServer::Handler& handler) {
    if (phase_ != Phase::writing && !read(handler)) return false;
    return phase_ != Phase::writing || write();
  }

 private:
  /// Closing a socket with unread bytes resets it, and the client may then lose the response. So
  /// the last phase discards what arrives until the client closes.
  enum class Phase { reading, writing, discarding };

  bool read(const HttpServer::Handler& handler) {
    std::array<char, 4096> chunk{};
    const ssize_t size = recv(socket_.get(), chunk.data(), chunk.size(), 0);
    if (size < 0) return errno == EAGAIN;
    if (phase_ == Phase::discarding) return size != 0;
    bytes_.append(chunk.data(), static_cast<std::size_t>(size));
    if (bytes_.empty()) return false;
    if (std::optional<std::string> response = respond_to(bytes_, size == 0, handler)) {
      bytes_ = std::move(*response);
      phase_ = Phase::writing;
    }
    return true;
  }

  bool write() {
    const ssize_t size = send(socket_.get(), &bytes_[sent_], bytes_.size() - sent_, MSG_NOSIGNAL);
    if (size < 0) return errno == EAGAIN;
    sent_ += static_cast<std::size_t>(size);
    if (sent_ == bytes_.size()) {
      std::string().swap(bytes_);
      shutdown(socket_.get(), SHUT_WR);
      phase_ = Phase::discarding;
    }
    return true;
  }

  Fd socket_;
  TimePoint deadline_ = Clock::now() + time_per_client;
  Phase phase_ = Phase::reading;
  /// The request, and then the response.
  std::string bytes_;
  std::size_t sent_ = 0;
};

class HttpLoop {
 public:
  HttpLoop(Fd listener, std::shared_ptr<const Fd> stop, HttpServer::Handler handler)
      : listener_(std::move(listener)), stop_(std::move(stop)), handler_(std::move(handler)) {
    polled_.reserve(first_client + max_clients);
  }

  void run() noexcept {
    while (wait()) {
      try {
        serve_clients();
        if (polled_[1].revents != 0) accept_clients();
      } catch (const std::exception&) {  // A lack of memory, which must not end the program.
        clients_.clear();
        std::this_thread::sleep_for(shortage_pause);
      }
    }
    clients_.clear();
    // A child between vfork and exec has a copy of the socket, which must not keep the port.
    shutdown(listener_.get(), SHUT_RDWR);
    listener_ = {};
  }

 private:
  static constexpr std::size_t first_client = 2;

  /// False once it is time to stop.
  bool wait() {
    polled_.assign({{stop_->get(), POLLIN, 0}, {listener_.get(), POLLIN, 0}});
    for (const HttpClient& client : clients_) polled_.push_back(client.interest());
    int timeout_ms = -1;
    if (!clients_.empty()) {
      const Duration left = std::max<Duration>(clients_.front().deadline() - Clock::now(), 0s);
      timeout_ms = static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(left).count());
    }
    if (poll(polled_.data(), polled_.size(), timeout_ms) < 0 && errno != EINTR) {
      std::this_thread::sleep_for(shortage_pause);
      eventfd_t count = 0;
      return eventfd_read(stop_->get(), &count) != 0;
    }
    return polled_[0].revents == 0;
  }

  void serve_clients() {
    const TimePoint now = Clock::now();
    std::size_t index = first_client;
    for (auto client = clients_.begin(); client != clients_.end(); ++index) {
      const bool open = polled_[index].revents == 0 || client->advance(handler_);
      client = open && now < client->deadline() ? std::next(client) : clients_.erase(client);
    }
  }

  void accept_clients() {
    for (int i = 0; i < accepts_per_poll; ++i) {
      Fd socket = Fd::open(
          [&] { return accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
      if (!socket) {
        // `accept4` reports a shortage even if nobody waits, and only the first call knows better.
        if (i == 0 && errno_code(errno, Errc::internal) == Errc::resource_exhausted) make_room();
        return;
      }
      if (clients_.size() == max_clients) clients_.pop_front();
      clients_.emplace_back(std::move(socket));
    }
  }

  void make_room() {
    if (!clients_.empty()) clients_.pop_front();
    std::this_thread::sleep_for(shortage_pause);
  }

  Fd listener_;
  std::shared_ptr<const Fd> stop_;
  HttpServer::Handler handler_;
  /// The oldest first.
  std::list<HttpClient> clients_;
  /// The stop signal, the listener, and then the clients.
  std::vector<pollfd> polled_;
};

Fd listen_for_http(std::string_view text, std::string_view option) {
  const Address address = parse_address(text, option);
  const std::string named = cat(option, " ", quoted(text));
  if (!address.port) throw_error(Errc::invalid_argument, named, " has no port; write host:port");
  const Resolution resolution = resolve(address.host);
  if (resolution.endpoints.empty()) {
    throw_error(Errc::invalid_argument, named, ": ", resolution.failure);
  }
  for (auto endpoint = resolution.endpoints.begin();;) {
    try {
      return listening_socket(endpoint->with_port(*address.port));
    } catch (const Exception& failure) {
      // A name can have records that are not this machine's.
      const Error& error = failure.error();
      if (error.code == Errc::unavailable && ++endpoint != resolution.endpoints.end()) continue;
      throw_error(error.code, named, ": ", error.cause);
    }
  }
}

}  // namespace

struct HttpServer::Running {
  OriginProcess origin;
  std::shared_ptr<const Fd> stop;
  std::mutex joining;
  std::thread thread;
  std::atomic<std::thread::id> thread_id;
};

HttpServer::HttpServer(std::string_view address, std::string_view option, Handler handler)
    : running_(std::make_unique<Running>()) {
  Fd listener = listen_for_http(address, option);
  address_ = Endpoint::local_of(listener.get()).text();
  Fd stop = Fd::open([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  if (!stop) throw_error(Errc::resource_exhausted, option, ": eventfd: ", errno_text(errno));
  running_->stop = std::make_shared<const Fd>(std::move(stop));
  auto loop = std::make_shared<HttpLoop>(std::move(listener), running_->stop, std::move(handler));
  try {
    running_->thread = start_thread("mw-http", [loop = std::move(loop), id = &running_->thread_id] {
      *id = std::this_thread::get_id();
      loop->run();
    });
  } catch (const std::system_error&) {
    throw Exception(no_thread_error());
  }
}

HttpServer::~HttpServer() {
  if (running_->origin.inherited()) {
    // Its thread is the parent's, so it can be neither joined nor detached.
    [[maybe_unused]] const Running* const leaked = running_.release();
    return;
  }
  close();
  if (running_->thread.joinable()) running_->thread.detach();  // This is that thread.
}

void HttpServer::close() noexcept {
  if (running_->origin.inherited()) return;
  eventfd_write(running_->stop->get(), 1);
  if (std::this_thread::get_id() == running_->thread_id) return;
  const std::lock_guard lock(running_->joining);
  if (running_->thread.joinable()) running_->thread.join();
}

}  // namespace manyworld::detail
