// TcpPath: tunes a socket for its path, so that nothing waits long in its queue or for a retry.
#include "link/tcp_path.hpp"

// The C library's tcp_info ends before the fields that are needed here, and clashes with this one.
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <bit>

namespace manyworld::detail {
namespace {

/// One TLS record.
constexpr std::size_t smallest_chunk = std::size_t{16} << 10U;
constexpr std::size_t largest_chunk = std::size_t{2} << 20U;
/// The writer is woken when half of them are left.
constexpr std::size_t unsent_chunks = 4;

tcp_info info_of(int socket) noexcept {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  return info;
}

void set_option(int socket, int option, int value) noexcept {
  setsockopt(socket, IPPROTO_TCP, option, &value, sizeof value);
}

}  // namespace

TcpPath::TcpPath(int socket) : socket_(socket) {
  // A heartbeat that is lost a few times in a row must not be retried ever more slowly.
  set_option(socket_, TCP_THIN_LINEAR_TIMEOUTS, 1);
  set_chunk_limit(smallest_chunk);
}

// The kernel doubles its wait after each loss, so five in a row would silence a healthy peer for
// 12 s. But a limit on the wait also makes it give the connection up sooner: after 14 s at the
// lowest limit, and after over seven times the limit at any other. That must not come first.
void TcpPath::set_patience(Duration patience) noexcept {
  using namespace std::chrono_literals;
  constexpr int tcp_rto_max_ms = 44;  // Older headers lack it.
  const Duration longest_wait = std::max<Duration>(patience / 7 - 1s, 1s);
  constexpr Duration kernels_own = 120s;
  if (longest_wait >= kernels_own) return;
  set_option(socket_, tcp_rto_max_ms, static_cast<int>(longest_wait / 1ms));
}

void TcpPath::measure() noexcept {
  written_ = 0;
  const std::uint64_t in_two_milliseconds = info_of(socket_).tcpi_pacing_rate / 500;
  const std::size_t bytes =
      std::bit_ceil(std::clamp<std::uint64_t>(in_two_milliseconds, smallest_chunk, largest_chunk));
  if (bytes != chunk_limit_) set_chunk_limit(bytes);
}

void TcpPath::set_chunk_limit(std::size_t bytes) noexcept {
  chunk_limit_ = bytes;
  set_option(socket_, TCP_NOTSENT_LOWAT, static_cast<int>(unsent_chunks * bytes));
}

PathReport path_report_of(int socket) noexcept {
  const tcp_info info = info_of(socket);
  std::array<std::uint32_t, SK_MEMINFO_VARS> memory{};
  socklen_t size = sizeof memory;
  getsockopt(socket, SOL_SOCKET, SO_MEMINFO, memory.data(), &size);
  int readable = 0;
  ioctl(socket, FIONREAD, &readable);
  return {.packets_received = info.tcpi_data_segs_in,
          .retransmissions = info.tcpi_total_retrans,
          .has_hole = memory[SK_MEMINFO_RMEM_ALLOC] != 0 && readable == 0,
          .unanswered_for = std::chrono::milliseconds(info.tcpi_last_ack_recv)};
}

}  // namespace manyworld::detail
