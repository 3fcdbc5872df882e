// Joins a pool, and keeps the links to the next stage that its leader asks for.
#include "replica/leader_session.hpp"

#include <algorithm>

namespace manyworld::serving {
namespace {

/// With the receiver's id in the name, a dial cannot reach another process that has its port now.
std::string link_prefix(Id receiver) {
  return std::string(detail::link_world_prefix) + std::to_string(receiver) + "/";
}

/// Where the previous stage dials, with port 0 for a free one.
std::string address_for_previous_stage(const std::string& advertised, const std::string& seen_at) {
  if (advertised.empty()) return seen_at.substr(0, seen_at.rfind(':')) + ":0";
  const auto colons = std::ranges::count(advertised, ':');
  if (colons == 0 || advertised.ends_with(']')) return advertised + ":0";
  return colons == 1 || advertised.starts_with('[') ? advertised : "[" + advertised + "]:0";
}

}  // namespace

World LeaderSession::join_world(std::string name, std::string address) {
  WorldOptions world = options_->world;
  world.name = std::move(name);
  world.rank = 1;
  world.size = 2;
  world.address = std::move(address);
  return manager_->join(world);
}

void LeaderSession::join() {
  leave();
  world_ = join_world(world_name_for(options_->name, random_id()), address_);
}

void LeaderSession::leave() {
  if (world_) leave_quietly(world_);
  world_ = {};
}

void LeaderSession::on_welcome(const Message& welcome, const Trailer& trailer,
                               const ReplicaTraits& traits) {
  if (traits.stage >= trailer.number) {
    throw Exception({Errc::invalid_argument, world_.name(), 0,
                     "there is no stage " + std::to_string(traits.stage) +
                         ": the pool has stages 0 to " + std::to_string(trailer.number - 1)});
  }
  id_ = random_id();
  if (traits.stage != 0) {
    const std::string address =
        address_for_previous_stage(options_->world.advertise_address, welcome.metadata);
    // The old one goes last, so that a fixed port stays bound.
    std::exchange(acceptor_,
                  manager_->accept({link_prefix(id_) + "*", 2, address, options_->world}))
        .close();
  }
  handler_timeout_ = trailer.handler_timeout;
  leader_ = welcome.from;
  refused_ = false;
  tell(leader_, {.kind = Trailer::Kind::ready, .id = id_, .traits = traits}, acceptor_.address());
}

Duration LeaderSession::notice_interval() const noexcept {
  return std::clamp<Duration>(handler_timeout_ / 8, std::chrono::milliseconds(1),
                              std::chrono::milliseconds(100));
}

void LeaderSession::on_refused(const Error& error) {
  leave();
  if (std::exchange(refused_, true)) return;
  manager_->log(LogLevel::warning, "still trying the pool at " + address_ +
                                       ", and serving the others: " + error.cause);
}

void LeaderSession::forget_leader() {
  id_ = 0;
  leader_ = {};
  while (!successors_.empty()) forget_successor(successors_.begin()->first);
}

void LeaderSession::dial_successor(Id id, std::string address) {
  successors_[id] = {join_world(link_prefix(id) + std::to_string(id_), std::move(address))};
}

void LeaderSession::forget_successor(Id id) {
  if (const auto entry = successors_.extract(id)) {
    leave_quietly(entry.mapped().world, brief_leave);
  }
}

void LeaderSession::on_joined(const Event& joined) {
  for (auto& [id, each] : successors_) {
    if (each.world != joined.world) continue;
    each.peer = joined.peer;
    tell(leader_, {Trailer::Kind::linked, id});
  }
}

void LeaderSession::on_lost(const Peer& lost, const Error& error) {
  for (auto& [id, each] : successors_) {
    if (each.peer != lost) continue;
    each.peer = {};
    tell(leader_, {Trailer::Kind::unlinked, id},
         "the link to the next stage ended: " + error.cause);
  }
}

Peer LeaderSession::successor(Id id) const {
  const auto found = successors_.find(id);
  return found != successors_.end() ? found->second.peer : Peer();
}

}  // namespace manyworld::serving
