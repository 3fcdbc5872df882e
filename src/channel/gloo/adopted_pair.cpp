// A Gloo pair on a socket of ours.
//
// A pair's constructor opens a port. The device's thread takes whoever connects there for the peer,
// and aborts the process if that connection is reset. So the pair is made on that very thread,
// which cannot accept meanwhile, and the port is closed again before the thread goes on.
#include "channel/gloo/adopted_pair.hpp"

#include <gloo/transport/tcp/context.h>
#include <gloo/transport/tcp/pair.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <array>
#include <cerrno>
#include <future>
#include <stdexcept>
#include <string_view>
#include <system_error>

namespace manyworld::detail {
namespace {

namespace tcp = gloo::transport::tcp;

/// The IP address of the end that `name_of` gives, or an empty string.
std::string host_of(const OwnedSocket& socket, decltype(&getsockname) name_of) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  std::array<char, NI_MAXHOST> host{};
  if (name_of(socket.get(), address, &size) != 0) return {};
  getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

/// As on a TCP link: nothing is congested within one machine, and BBR would pace it even so.
void stop_pacing_if_local(const OwnedSocket& socket) {
  if (host_of(socket, getsockname) != host_of(socket, getpeername)) return;
  constexpr std::string_view unpaced = "reno";
  setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, unpaced.data(), unpaced.size());
}

class AdoptedPair final : public tcp::Pair {
 public:
  /// Only on the device's thread.
  AdoptedPair(tcp::Device& device, tcp::Context& context, int peer_rank, OwnedSocket socket,
              PairProgress* progress)
      : tcp::Pair(&context, &device, peer_rank, context.getTimeout()), progress_(progress) {
    const std::lock_guard lock(m_);
    if (const OwnedSocket port(std::exchange(fd_, -1)); port) {
      device.unregisterDescriptor(port.get(), this);
    }
    const int on = 1;
    if (setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0) {
      throw std::system_error(errno, std::generic_category(), "cannot set TCP_NODELAY");
    }
    stop_pacing_if_local(socket);
    self_ = tcp::Address::fromSockName(socket.get());
    peer_ = tcp::Address::fromPeerName(socket.get());
    device.registerDescriptor(socket.get(), EPOLLIN, this);
    fd_ = socket.release();
    state_ = CONNECTED;
  }
  AdoptedPair(const AdoptedPair&) = delete;
  AdoptedPair& operator=(const AdoptedPair&) = delete;

  /// The device's thread must let go of it while it is still of this class.
  ~AdoptedPair() override {
    const std::lock_guard lock(m_);
    if (state_ != CLOSED) tcp::Pair::changeState(CLOSED);
  }

 private:
  /// Gloo throws at bytes that break its protocol, and nothing on its thread would catch that.
  void handleReadWrite(int events) override {
    try {
      tcp::Pair::handleReadWrite(events);
    } catch (const std::exception& error) {
      if (!ex_) signalException(std::string(error.what()));
    }
    if (progress_ == nullptr || !ex_) return;
    progress_->failure = ex_;
    progress_->on_change();
  }

  bool write(tcp::Op& op) override {
    if (!tcp::Pair::write(op)) return false;
    if (progress_ != nullptr && op.getOpcode() == tcp::Op::SEND_UNBOUND_BUFFER) {
      --progress_->unfinished_sends;
      progress_->on_change();
    }
    return true;
  }

  bool read() override {
    if (!tcp::Pair::read()) return false;
    // A receive leaves that table when its bytes start to come, and just now none is half done.
    if (progress_ != nullptr && progress_->unfinished_receives != localPendingRecv_.size()) {
      progress_->unfinished_receives = localPendingRecv_.size();
      progress_->on_change();
    }
    return true;
  }

  PairProgress* const progress_;
};

/// Runs on the device's thread as soon as its socket is writable or broken, which is at once.
class Adoption final : public tcp::Handler {
 public:
  Adoption(tcp::Device& device, tcp::Context& context, int peer, OwnedSocket socket,
           PairProgress* progress)
      : device_(device),
        context_(context),
        peer_(peer),
        socket_(std::move(socket)),
        progress_(progress) {}

  void run() {
    std::future<Failure> outcome = promise_.get_future();
    device_.registerDescriptor(socket_.get(), EPOLLOUT, this);
    if (const Failure failure = outcome.get()) throw std::runtime_error(*failure);
  }

  void handleEvents(int /*events*/) override {
    // This object is gone as soon as the promise is kept.
    std::promise<Failure> promise = std::move(promise_);
    Failure failure;
    try {
      device_.unregisterDescriptor(socket_.get(), this);
      context_.getPair(peer_) =
          std::make_unique<AdoptedPair>(device_, context_, peer_, std::move(socket_), progress_);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    promise.set_value(std::move(failure));
  }

 private:
  /// A failure crosses as text: ThreadSanitizer cannot see how the runtime shares an exception.
  using Failure = std::optional<std::string>;

  tcp::Device& device_;
  tcp::Context& context_;
  const int peer_;
  OwnedSocket socket_;
  PairProgress* const progress_;
  std::promise<Failure> promise_;
};

}  // namespace

void adopt_connection(gloo::transport::Device& device, gloo::transport::Context& context, int peer,
                      OwnedSocket socket, PairProgress* progress) {
  Adoption(dynamic_cast<tcp::Device&>(device), dynamic_cast<tcp::Context&>(context), peer,
           std::move(socket), progress)
      .run();
}

}  // namespace manyworld::detail
