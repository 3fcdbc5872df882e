// The wording of the demos' lines, and the bookkeeping that prints each loss and reason once.
#include "common/narrator.hpp"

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

/// One element stands for all if they are the same, so that `--bytes` does not change the line.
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

/// Picks the reasons that are worth a line: each once per wait, and none while all are starting.
class Wait {
 public:
  bool is_news(const std::string& reason, Clock::time_point now) {
    if (reason.empty()) {
      *this = Wait();
      return false;
    }
    if (now < quiet_until_ || !told_.insert(reason).second) return false;
    quiet_until_ = now + 1s;
    return true;
  }

 private:
  Clock::time_point quiet_until_ = Clock::now() + 500ms;
  std::set<std::string> told_;
};

}  // namespace

int number_of(Program program, const std::string& world, int rank) {
  return program == Program::multi_world && rank != 0 ? world_index(world) : rank;
}

Narrator::Narrator(const Options& options) : program_(options.program) {
  if (options.duration) deadline_ = Clock::now() + *options.duration;
}

void Narrator::sending(const mw::World& world) const {
  say(who(world.name(), world.rank()) + " is sending tensor to rank 0" + where(world.name()));
}

void Narrator::sent(const mw::World& world) const {
  say(who(world.name(), world.rank()) + " sent tensor to rank 0" + where(world.name()));
}

void Narrator::received(const mw::Message& message) {
  connected(message.from);
  const std::string& world = message.from.world_name();
  say("Rank 0 received tensor " + describe(message) + " from " +
      std::to_string(number_of(program_, world, message.from.rank())) + where(world));
}

void Narrator::connected(const mw::Peer& peer) {
  std::unique_lock lock(mutex_);
  Session& session = sessions_[{peer.world_name(), peer.rank()}];
  if (session.peer == peer) return;
  const Session previous = std::exchange(session, {.peer = peer});
  lock.unlock();
  if (previous.peer) {
    say(who(peer.world_name(), peer.rank()) + " is reconnected" + where(peer.world_name()));
  }
}

bool Narrator::failed(const mw::Error& error) {
  const bool lost = error.code == mw::Errc::peer_lost;
  if (!lost && error.code != mw::Errc::peer_left) {
    const std::lock_guard lock(mutex_);
    if (error.code != mw::Errc::closed && !fatal_) fatal_ = error;
    has_fatal_.notify_all();
    return false;
  }
  if (error.peer) connected(error.peer);  // The session may have ended before its first message.
  std::unique_lock lock(mutex_);
  const bool told = std::exchange(sessions_[{error.world, error.rank}].ended, true);
  lock.unlock();
  if (!told) {
    say(who(error.world, error.rank) + (lost ? "'s connection is aborted" : " has left") +
        where(error.world));
  }
  return true;
}

void Narrator::watch(std::span<const mw::World> worlds) {
  std::vector<Wait> waits(worlds.size());
  for (;;) {
    for (std::size_t i = 0; i < worlds.size(); ++i) {
      const mw::WorldStatus status = worlds[i].status();
      if (status.closed) throw mw::Exception(*status.closed);
      const std::string reason = reason_to_wait(status);
      if (waits[i].is_news(reason, Clock::now())) {
        remark(who(status.name, status.rank) + " is waiting" + where(status.name) + ": " + reason);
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

std::string Narrator::who(const std::string& world, int rank) const {
  return "Rank " + std::to_string(number_of(program_, world, rank));
}

std::string Narrator::where(const std::string& world) const {
  return program_ == Program::multi_world ? " in " + world : "";
}

}  // namespace demo
