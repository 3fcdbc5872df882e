// Relays packets between two tunnels, each at its time.
#include "chaos/slow_link.hpp"

#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <system_error>
#include <utility>

namespace manyworld::tools {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// After this many packets from one host, the relay sees to those that are due.
constexpr int packets_per_turn = 256;
/// To wake for each packet of a flood would take a core. So while packets come faster than one in
/// `flood_gap`, the relay wakes only once in `flood_period`, as a network card limits interrupts.
constexpr auto flood_gap = 80us;
constexpr auto flood_period = 200us;
/// How long the packets are counted for that.
constexpr auto flood_window = 2ms;
/// Any more are dropped, and TCP sends them again.
constexpr std::size_t max_held_packets = 1024;

/// Batches make a fast link cheap to relay. But a loss would take a whole batch, and on a slow link
/// a batch would be a large part of the queue.
bool can_batch(const LinkShape& shape) {
  return shape.loss == 0 && shape.megabits_per_second >= 100;
}

LinkShape with_own_seed(LinkShape shape, int host) {
  shape.seed = 2 * shape.seed + static_cast<std::uint64_t>(host);
  return shape;
}

/// Otherwise a thread that spins would delay packets by a time slice. Where this is refused, the
/// link is only less exact.
void wake_on_time() {
  ::prctl(PR_SET_TIMERSLACK, 1);
  const sched_param lowest{.sched_priority = 1};
  ::sched_setscheduler(0, SCHED_FIFO, &lowest);
}

timespec time_until(Clock::time_point due) {
  const auto left = std::clamp<std::chrono::nanoseconds>(due - Clock::now(), 0s, 1h);
  return {.tv_sec = left / 1s, .tv_nsec = (left % 1s).count()};
}

}  // namespace

SlowLink::End::End(int index, LinkShape shape, const std::string& congestion_control)
    : host(congestion_control),
      tunnel(host, address(index), address(1 - index), can_batch(shape)),
      line(with_own_seed(shape, index)) {}

std::optional<std::string> SlowLink::why_unavailable() {
  try {
    const End trial(0, {}, {});
    return std::nullopt;
  } catch (const std::system_error& error) {
    return error.what();
  }
}

SlowLink::SlowLink(const LinkShape& shape, const std::string& congestion_control)
    : ends_{End(0, shape, congestion_control), End(1, shape, congestion_control)},
      relay_([this] { relay(); }) {}

SlowLink::~SlowLink() {
  ::shutdown(doorbell_.writer.get(), SHUT_WR);
  relay_.join();
}

std::string SlowLink::address(int host) { return "198.51.100." + std::to_string(host + 1); }

NetworkNamespace::Visit SlowLink::visit(int host) const {
  return NetworkNamespace::Visit(ends_.at(host).host);
}

void SlowLink::hold_data_from(int host) {
  const std::lock_guard lock(mutex_);
  ends_.at(host).holding = true;
}

void SlowLink::release_data_from(int host) {
  const std::lock_guard lock(mutex_);
  End& end = ends_.at(host);
  end.holding = false;
  for (Packet& packet : std::exchange(end.held, {})) end.line.push(std::move(packet), Clock::now());
  ::send(doorbell_.writer.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

PacketCounts SlowLink::counts_from(int host) const {
  const std::lock_guard lock(mutex_);
  return ends_.at(host).line.counts();
}

void SlowLink::relay() {
  wake_on_time();
  std::array<pollfd, 3> watched{{{ends_[0].tunnel.descriptor(), POLLIN, 0},
                                 {ends_[1].tunnel.descriptor(), POLLIN, 0},
                                 {doorbell_.reader.get(), POLLIN, 0}}};
  bool flooded = false;
  for (Clock::time_point counted_since = Clock::now();;) {
    const Clock::time_point due =
        std::min(move_packets(ends_[0], ends_[1]), move_packets(ends_[1], ends_[0]));
    if (const Clock::time_point now = Clock::now(); now - counted_since >= flood_window) {
      flooded =
          std::exchange(packets_read_, 0) * flood_gap > now - std::exchange(counted_since, now);
    }
    if (flooded) std::this_thread::sleep_for(flood_period);
    const timespec timeout = time_until(due);
    if (::ppoll(watched.data(), watched.size(), &timeout, nullptr) <= 0) continue;
    char ring = 0;
    if (watched[2].revents != 0 && ::recv(watched[2].fd, &ring, 1, MSG_DONTWAIT) == 0) return;
  }
}

DelayLine::Time SlowLink::move_packets(End& from, const End& to) {
  const std::lock_guard lock(mutex_);
  for (int taken = 0; taken < packets_per_turn; ++taken) {
    std::optional<Packet> packet = from.tunnel.read();
    if (!packet) break;
    ++packets_read_;
    if (!from.holding || !Tunnel::carries_data(*packet)) {
      from.line.push(std::move(*packet), Clock::now());
    } else if (from.held.size() < max_held_packets) {
      from.held.push_back(std::move(*packet));
    }
  }
  const Clock::time_point now = Clock::now();
  std::optional<Packet> batch = from.line.pop(now);
  while (batch) {
    std::optional<Packet> next = from.line.pop(now);
    if (next && Tunnel::join(*batch, *next)) continue;
    to.tunnel.write(*batch);
    batch = std::move(next);
  }
  return from.line.next_arrival();
}

}  // namespace manyworld::tools
