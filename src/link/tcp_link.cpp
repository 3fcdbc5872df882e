// The link over a TCP socket.
#include "link/tcp_link.hpp"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <array>
#include <cerrno>

#include "core/text.hpp"
#include "link/address.hpp"
#include "link/tcp_path.hpp"

namespace manyworld::detail {
namespace {

class TcpLink final : public Link {
 public:
  // NOLINTNEXTLINE(modernize-make-unique): it would touch every page of an idle link's buffer.
  explicit TcpLink(Fd socket) : socket_(std::move(socket)), buffer_(new Buffer) {
    // Nothing is congested between two processes of one machine, and BBR would pace them even so.
    const std::string own_host = Endpoint::local_of(socket_.get()).host();
    if (own_host == Endpoint::remote_of(socket_.get()).host()) {
      constexpr std::string_view unpaced = "reno";
      setsockopt(socket_.get(), IPPROTO_TCP, TCP_CONGESTION, unpaced.data(), unpaced.size());
    } else {
      path_.emplace(socket_.get());
    }
  }

  [[nodiscard]] Route route() const override { return Route::tcp; }

  void start(ControlLoop& loop, Job on_ready) override {
    loop_ = &loop;
    on_ready_ = on_ready;
    watch_.emplace(loop, socket_.get(), std::move(on_ready));
  }

  std::size_t read(Bytes into) override {
    if (buffered_.empty()) {
      if (ended_ || drained_) return 0;
      if (into.size() >= direct_bytes) return receive(into.first(std::min(into.size(), max_step)));
      buffered_ = Bytes(*buffer_).first(receive(*buffer_));
    }
    const std::size_t count = std::min(into.size(), buffered_.size());
    std::memcpy(into.data(), buffered_.data(), count);
    buffered_ = buffered_.subspan(count);
    return count;
  }

  std::size_t read_scattered(std::span<const Bytes> runs) override {
    if (buffered_.empty()) return ended_ || drained_ ? 0 : receive_scattered(runs);
    std::size_t total = 0;
    for (auto run = runs.begin(); run != runs.end() && !buffered_.empty(); ++run) {
      total += read(*run);
    }
    return total;
  }

  ConstBytes peek() override {
    if (buffered_.empty() && !ended_) buffered_ = Bytes(*buffer_).first(receive(*buffer_));
    return buffered_;
  }
  void skip(std::size_t bytes) override {
    buffered_ = buffered_.subspan(bytes);
    drained_ = false;
  }

  std::size_t write(std::span<const ConstBytes> parts) override {
    if (write_failed_) return 0;
    std::size_t total = 0;
    for (const ConstBytes part : parts) total += part.size();
    const ssize_t sent = total <= flat_bytes ? send_flat(parts) : send_gathered(parts);
    if (sent > 0 && path_) path_->on_written(static_cast<std::size_t>(sent));
    if (sent >= 0) return static_cast<std::size_t>(sent);
    // Only the writing stops. What the peer sent before it went is still to be read.
    write_failed_ = errno != EAGAIN && errno != EINTR && errno != ENOBUFS && errno != ENOMEM;
    return 0;
  }

  [[nodiscard]] std::size_t unacknowledged_bytes() const override {
    int bytes = 0;
    ioctl(socket_.get(), SIOCOUTQ, &bytes);
    return static_cast<std::size_t>(bytes);
  }

  [[nodiscard]] std::size_t chunk_limit() const override {
    return path_ ? path_->chunk_limit() : max_socket_write;
  }
  void set_patience(Duration patience) override {
    if (path_) path_->set_patience(patience);
  }
  [[nodiscard]] std::optional<PathReport> report_on_path() const override {
    return path_report_of(socket_.get());
  }

  std::optional<std::string> end_reason() override {
    drained_ = false;
    if (quiet_timer_ && !ended_ && has_fallen_quiet()) ended_ = death_reason;
    return buffered_.empty() ? ended_ : std::nullopt;
  }

  void arm(bool readable, bool writable) override {
    if (readable && (!buffered_.empty() || ended_)) {
      if (!std::exchange(posted_, true)) loop_->post(on_ready_);
      readable = false;
    }
    watch_->arm(readable, writable && !write_failed_);
  }

  void park() override { watch_->park(); }
  void acknowledge() override { posted_ = false; }
  void shut_down_writing() override { shutdown(socket_.get(), SHUT_WR); }

  void on_peer_died() override {
    quiet_timer_.emplace(*loop_, on_ready_);
    quiet_at_ = Clock::now() + quiet_period;
  }

 private:
  /// A dead process's kernel goes on sending what it wrote, as fast as this side reads.
  static constexpr Duration quiet_period = std::chrono::milliseconds(5);
  using Buffer = std::array<std::byte, std::size_t{16} << 10U>;
  /// Reads of this size go straight to their destination.
  static constexpr std::size_t direct_bytes = 4096;
  /// Below this, copying the parts together is cheaper than sendmsg's vector.
  static constexpr std::size_t flat_bytes = 1024;

  bool has_fallen_quiet() {
    const TimePoint now = Clock::now();
    int unread = 0;
    ioctl(socket_.get(), FIONREAD, &unread);
    if (std::exchange(received_, false) || unread != 0) {
      quiet_at_ = now + quiet_period;
      // The rest may be waiting for an acknowledgement, which must not be delayed.
      const int on = 1;
      setsockopt(socket_.get(), IPPROTO_TCP, TCP_QUICKACK, &on, sizeof on);
    }
    if (now < quiet_at_) quiet_timer_->arm(quiet_at_);
    return now >= quiet_at_;
  }

  std::size_t receive(Bytes into) {
    return on_received(recv(socket_.get(), into.data(), into.size(), 0), into.size());
  }

  std::size_t receive_scattered(std::span<const Bytes> runs) {
    std::array<iovec, max_runs> vector;
    msghdr message{};
    message.msg_iov = vector.data();
    std::size_t wanted = 0;
    for (const Bytes run : runs) {
      vector[message.msg_iovlen++] = {run.data(), run.size()};
      wanted += run.size();
    }
    return on_received(recvmsg(socket_.get(), &message, 0), wanted);
  }

  std::size_t on_received(ssize_t got, std::size_t wanted) {
    if (got > 0) {
      received_ = true;
      drained_ = static_cast<std::size_t>(got) < wanted;
      return static_cast<std::size_t>(got);
    }
    if (got == 0) {
      ended_ = "connection closed";
    } else if (errno != EAGAIN && errno != EINTR) {
      ended_ = errno_text(errno);
    }
    return 0;
  }

  ssize_t send_flat(std::span<const ConstBytes> parts) {
    std::array<std::byte, flat_bytes> flat;
    std::size_t size = 0;
    for (const ConstBytes part : parts) {
      std::memcpy(flat.data() + size, part.data(), part.size());
      size += part.size();
    }
    return send(socket_.get(), flat.data(), size, MSG_NOSIGNAL);
  }

  ssize_t send_gathered(std::span<const ConstBytes> parts) {
    std::array<iovec, max_runs> vector;
    msghdr message{};
    message.msg_iov = vector.data();
    std::size_t room = max_socket_write;
    for (const ConstBytes part : parts) {
      if (room == 0 || message.msg_iovlen == vector.size()) break;
      const std::size_t size = std::min(part.size(), room);
      vector[message.msg_iovlen++] = {const_cast<std::byte*>(part.data()), size};
      room -= size;
    }
    return sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
  }

  Fd socket_;
  /// Unset within one machine.
  std::optional<TcpPath> path_;
  std::optional<FdWatch> watch_;
  ControlLoop* loop_ = nullptr;
  Job on_ready_;
  bool posted_ = false;

  std::unique_ptr<Buffer> buffer_;
  Bytes buffered_;
  /// The last recv came back short, so another in this round would be a wasted system call.
  bool drained_ = false;
  std::optional<std::string> ended_;
  bool write_failed_ = false;

  /// Set once the peer has died.
  std::optional<Timer> quiet_timer_;
  TimePoint quiet_at_ = never;
  bool received_ = false;
};

}  // namespace

std::unique_ptr<Link> make_tcp_link(Fd socket) {
  return std::make_unique<TcpLink>(std::move(socket));
}

}  // namespace manyworld::detail
