// The wording of the demos' lines, and the bookkeeping that prints each loss and reason once.
#include "common/line_printer.hpp"

#include <algorithm>
#include <cstring>
#include <set>
#include <vector>

#include "common/device.hpp"
#include "common/output.hpp"

namespace demo {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// If all elements are equal it shows only one, so that `--bytes` does not change the line.
std::string describe(const mw::Message& message) {
  if (message.tensors.empty()) return "(none)";
  const mw::Tensor tensor = on_device(message.tensors.front(), mw::Device{});
  if (tensor.dtype() != mw::float32 || tensor.numel() <= 1) return to_string(tensor);
  const std::span<const std::byte> bytes = tensor.bytes();
  const std::span<const std::byte> shifted = bytes.subspan(sizeof(float));
  const bool uniform = std::memcmp(bytes.data(), shifted.data(), shifted.size()) == 0;
  return to_string(uniform ? tensor.view({1}) : tensor);
}

/// A sender needs only the leader, whoever else is missing.
std::string reason_to_wait(const mw::WorldStatus& status) {
  const bool has_leader = status.rank != 0 && status.peers.front().connected;
  return has_leader ? "" : status.reason;
}

/// Decides which reasons for waiting to print: each once per wait, at most one a second, and none
/// in the first half second, when the other ranks are probably just starting.
class ReasonFilter {
 public:
  bool should_print(const std::string& reason, Clock::time_point now) {
    if (reason.empty()) {
      *this = ReasonFilter();
      return false;
    }
    if (now < quiet_until_ || !printed_.insert(reason).second) return false;
    quiet_until_ = now + 1s;
    return true;
  }

 private:
  Clock::time_point quiet_until_ = Clock::now() + 500ms;
  std::set<std::string> printed_;
};

}  // namespace

int number_of(Program program, const std::string& world, int rank) {
  return program == Program::multi_world && rank != 0 ? world_index(world) : rank;
}

LinePrinter::LinePrinter(const Options& options) : program_(options.program) {
  if (options.duration) deadline_ = Clock::now() + *options.duration;
}

void LinePrinter::sending(const mw::World& world) const {
  print_line(who(world.name(), world.rank()) + " is sending tensor to rank 0" +
             where(world.name()));
}

void LinePrinter::sent(const mw::World& world) const {
  print_line(who(world.name(), world.rank()) + " sent tensor to rank 0" + where(world.name()));
}

void LinePrinter::received(const mw::Message& message) {
  connected(message.from);
  const std::string& world = message.from.world_name();
  print_line("Rank 0 received tensor " + describe(message) + " from " +
             std::to_string(number_of(program_, world, message.from.rank())) + where(world));
}

void LinePrinter::connected(const mw::Peer& peer) {
  std::unique_lock lock(mutex_);
  PeerState& state = peers_[{peer.world_name(), peer.rank()}];
  if (state.peer == peer) return;
  const PeerState previous = std::exchange(state, {.peer = peer});
  lock.unlock();
  if (previous.peer) {
    print_line(who(peer.world_name(), peer.rank()) + " is reconnected" + where(peer.world_name()));
  }
}

bool LinePrinter::failed(const mw::Error& error) {
  const bool lost = error.code == mw::Errc::peer_lost;
  if (!lost && error.code != mw::Errc::peer_left) {
    const std::lock_guard lock(mutex_);
    if (error.code != mw::Errc::closed && !fatal_) fatal_ = error;
    has_fatal_.notify_all();
    return false;
  }
  if (error.peer) connected(error.peer);  // The session may have ended before its first message.
  std::unique_lock lock(mutex_);
  const bool printed = std::exchange(peers_[{error.world, error.rank}].ended, true);
  lock.unlock();
  if (!printed) {
    print_line(who(error.world, error.rank) + (lost ? "'s connection is aborted" : " has left") +
               where(error.world));
  }
  return true;
}

void LinePrinter::run_until_done(std::span<const mw::World> worlds) {
  std::vector<ReasonFilter> filters(worlds.size());
  for (;;) {
    for (std::size_t i = 0; i < worlds.size(); ++i) {
      const mw::WorldStatus status = worlds[i].status();
      if (status.closed) throw mw::Exception(*status.closed);
      const std::string reason = reason_to_wait(status);
      if (filters[i].should_print(reason, Clock::now())) {
        print_stderr_line(who(status.name, status.rank) + " is waiting" + where(status.name) +
                          ": " + reason);
      }
    }
    const Clock::time_point end = deadline_.value_or(Clock::time_point::max());
    std::unique_lock lock(mutex_);
    has_fatal_.wait_until(lock, std::min(Clock::now() + 100ms, end),
                          [this] { return fatal_.has_value(); });
    if (fatal_) throw mw::Exception(*fatal_);
    if (Clock::now() >= end) return;
  }
}

std::string LinePrinter::who(const std::string& world, int rank) const {
  return "Rank " + std::to_string(number_of(program_, world, rank));
}

std::string LinePrinter::where(const std::string& world) const {
  return program_ == Program::multi_world ? " in " + world : "";
}

}  // namespace demo
