// Cluster: the processes of one schedule, and the sessions between them.
#include "cluster.hpp"

namespace manyworld::detail::sim {
namespace {

std::size_t index_of(const Member& member) {
  return static_cast<std::size_t>(member.process->rank);
}

std::array<Member*, 3> worlds_of(const Process& process) {
  return {process.original, process.joined, process.candidate};
}

/// Worlds meet by name, which for a shrunk one is its lineup's digest.
bool same_name(const Member& one, const Member& other) {
  if (!one.lineup || !other.lineup) return one.lineup == other.lineup;
  return one.lineup->round == other.lineup->round && one.lineup->digest() == other.lineup->digest();
}

}  // namespace

std::string describe(const RankSet& ranks, int size) {
  std::string text;
  for (int rank = 0; rank < size; ++rank) {
    if (ranks.has(rank)) text += cat(text.empty() ? "" : " ", rank);
  }
  return "{" + text + "}";
}

Process& Cluster::start(int rank) {
  Process*& holder = holders_.at(static_cast<std::size_t>(rank));
  if (holder != nullptr) holder->replaced = true;
  holder = &processes_.emplace_back(rank, size_, processes_.size() + 1);
  holder->original = &members_.emplace_back(Member{holder});
  holder->jobs = &pipes_.emplace_back(Pipe{holder->original, holder->original});
  for (const Process& each : processes_) {
    if (each.alive && !each.replaced && each.agreement.latest()) holder->elders.push_back(&each);
  }
  say(*holder, "starts");
  return *holder;
}

void Cluster::crash(Process& process) {
  say(process, "FAULT: crashes");
  process.alive = false;
  for (Pipe* pipe : busy_) {
    if (pipe->from->process != &process || !random_.one_in(2)) continue;
    const std::size_t kept = random_.index_below(pipe->packets.size() - pipe->next + 1);
    // The start of a session stays, or nothing would tell its receiver that it is over.
    const std::size_t size = std::max<std::size_t>(pipe->next + kept, pipe->next == 0 ? 1 : 0);
    pipe->packets.resize(std::min(size, pipe->packets.size()), {Packet::Kind::end});
  }
  for (Pipe& pipe : pipes_) {
    if (pipe.from->process == &process && pipe.back != nullptr) send(pipe, {Packet::Kind::end});
  }
}

bool Cluster::hindered(const Pipe& pipe) {
  return (pipe.to->process->deaf_to & pipe.from->process->bit()) != 0 && pipe.back != nullptr;
}

void Cluster::run_watchdog(Process& process) {
  for (Member* member : worlds_of(process)) {
    if (member == nullptr) continue;
    for (Pipe* pipe : member->incoming) {
      const bool silent = pipe != nullptr && (hindered(*pipe) || pipe->from->process->frozen);
      if (silent && !random_.one_in(8)) end_session(*pipe);
    }
  }
}

void Cluster::reset_a_session(Process& process) {
  Member* member = worlds_of(process).at(random_.index_below(3));
  if (member == nullptr) return;
  Pipe* pipe = member->incoming.at(static_cast<std::size_t>(random_.below(size_)));
  if (pipe != nullptr) end_session(*pipe);
}

bool Cluster::dial(Process& process) {
  bool any = false;
  for (Member* member : worlds_of(process)) {
    if (member == nullptr) continue;
    for (Process& peer : processes_) {
      const auto rank = static_cast<std::size_t>(peer.rank);
      if (member->incoming[rank] != nullptr || member->dialled[rank]) continue;
      if (peer.rank == process.rank || !peer.alive || peer.frozen) continue;
      for (Member* other : worlds_of(peer)) {
        any = (other != nullptr && same_name(*member, *other) && connect(*member, *other)) || any;
      }
    }
  }
  return any;
}

// Any process of a rank may take a place that is free, which is more than a real host allows.
bool Cluster::connect(Member& one, Member& other) {
  const auto refuses = [](const Member& member, const Member& peer) {
    const std::size_t rank = index_of(peer);
    return member.incoming[rank] != nullptr || member.dialled[rank] ||
           (member.process->deaf_to & peer.process->bit()) != 0;
  };
  if (refuses(one, other) || refuses(other, one)) return false;
  Pipe& there = pipes_.emplace_back(Pipe{&one, &other});
  Pipe& back = pipes_.emplace_back(Pipe{&other, &one, &there});
  there.back = &back;
  for (Pipe* pipe : {&there, &back}) {
    pipe->packets.reserve(8);
    pipe->to->dialled[index_of(*pipe->from)] = true;
    send(*pipe, {Packet::Kind::start});
  }
  return true;
}

void Cluster::send(Pipe& pipe, Packet packet) {
  if (pipe.ended || !pipe.to->process->alive) return;
  pipe.packets.push_back(std::move(packet));
  if (!std::exchange(pipe.busy, true)) busy_.push_back(&pipe);
}

int Cluster::deliver(int most) {
  int delivered = 0;
  // The pipes before `stuck` cannot deliver.
  for (std::size_t stuck = 0; delivered < most && stuck < busy_.size();) {
    Pipe*& place = busy_[stuck + random_.index_below(busy_.size() - stuck)];
    Pipe& pipe = *place;
    const Process& receiver = *pipe.to->process;
    if (pipe.ended || !receiver.alive || pipe.next == pipe.packets.size()) {
      pipe.busy = false;
      place = busy_.back();
      busy_.pop_back();
    } else if (receiver.frozen || hindered(pipe)) {
      std::swap(place, busy_[stuck++]);
    } else {
      const Packet packet = std::move(pipe.packets[pipe.next++]);
      receive(pipe, packet);
      ++delivered;
    }
  }
  return delivered;
}

bool Cluster::drain() {
  constexpr int limit = 100'000;
  for (int turn = 0; turn < 100; ++turn) {
    if (deliver(limit) == limit) return false;
    bool dialled = false;
    for (Process& each : processes_)
      dialled = (each.alive && !each.frozen && dial(each)) || dialled;
    if (!dialled) return true;
  }
  return false;
}

void Cluster::receive(Pipe& pipe, const Packet& packet) {
  Process& process = *pipe.to->process;
  const int rank = pipe.from->process->rank;
  switch (packet.kind) {
    case Packet::Kind::start:
      return on_started(pipe);
    case Packet::Kind::end:
      return end_session(pipe);
    case Packet::Kind::review:
      return review(process);
    case Packet::Kind::share:
      return add_share(*pipe.to, rank, packet.share);
    case Packet::Kind::gate:
      process.gate.on_note(rank, *packet.gate, actions_);
      return carry_out_gate_actions(process);
    case Packet::Kind::note:
      process.agreement.on_note(rank, packet.note);
      return after_input(process);
  }
}

void Cluster::on_started(Pipe& pipe) {
  Member& member = *pipe.to;
  Process& process = *member.process;
  Process& peer = *pipe.from->process;
  member.dialled[index_of(*pipe.from)] = false;
  if (member.closed) return end_session(pipe);
  member.incoming[index_of(*pipe.from)] = &pipe;
  if (member.lineup) {
    process.agreement.on_linked(peer.rank);
    report_formed(member);
  } else {
    say(process, "meets ", peer.rank, ".", peer.incarnation);
    Process* before = std::exchange(process.met[index_of(*pipe.from)], &peer);
    if (before != nullptr && before != &peer) before->displaced = true;
    process.has_met |= peer.bit();
    process.agreement.on_met(peer.rank, peer.incarnation);
  }
  if (process.called == &member) process.agreement.on_reachable(peer.rank, true);
  after_input(process);
  if (member.lineup) return;
  process.gate.on_joined(peer.rank, peer.incarnation, actions_);
  carry_out_gate_actions(process);
}

void Cluster::end_session(Pipe& incoming) {
  Member& member = *incoming.to;
  Process& process = *member.process;
  const int rank = incoming.from->process->rank;
  incoming.ended = true;
  send(*incoming.back, {Packet::Kind::end});
  member.incoming[index_of(*incoming.from)] = nullptr;
  if (member.closed) return;
  say(process, "loses rank ", rank, member.lineup ? " in a shrunk world" : "");
  if (!member.lineup) {
    process.gate.on_parted(rank, {Errc::peer_lost, rank}, actions_);
    carry_out_gate_actions(process);
  }
  if (process.called != &member) return;
  process.agreement.on_reachable(rank, false);
  after_input(process);
}

void Cluster::close(Member*& member) {
  Member* closing = std::exchange(member, nullptr);
  if (closing == nullptr) return;
  closing->closed = true;
  for (Pipe* pipe : closing->incoming) {
    if (pipe != nullptr) end_session(*pipe);
  }
}

void Cluster::report_formed(Member& member) {
  const auto sessions = max_ranks - std::ranges::count(member.incoming, nullptr);
  if (sessions + 1 == member.lineup->ranks.count()) {
    member.process->agreement.on_formed(*member.lineup);
  }
}

void Cluster::add_share(Member& member, int rank, const Lineup* lineup) {
  member.shares.at(static_cast<std::size_t>(rank)) = lineup;
  const auto shares = max_ranks - std::ranges::count(member.shares, nullptr);
  if (shares == member.lineup->ranks.count()) observer_.on_sum(member);
}

void Cluster::send_notes(Process& process) {
  const ShrinkNote* said = nullptr;
  process.agreement.send_notes([&](int rank, const SharedShrinkNote& note) {
    if (trace_ && std::exchange(said, note.get()) == nullptr && note->round != 0) {
      say(process, "round ", note->round, ", call ", static_cast<int>(note->call), ", stage ",
          static_cast<int>(note->stage), ", proposal ", describe(note->proposal, size_),
          ", latest ", note->latest->round, describe(note->latest->ranks, size_));
    }
    for (Member* member : worlds_of(process)) {
      Pipe* pipe = member != nullptr ? member->incoming[static_cast<std::size_t>(rank)] : nullptr;
      if (pipe != nullptr) send(*pipe->back, {Packet::Kind::note, note});
    }
  });
}

void Cluster::after_input(Process& process) {
  send_notes(process);
  const Agreement& agreement = process.agreement;
  const auto differs = [](const Member* member, const SharedLineup& lineup) {
    return (member != nullptr ? member->lineup.get() : nullptr) != lineup.get();
  };
  const bool due =
      differs(process.joined, agreement.joined()) ||
      differs(process.candidate, agreement.candidate()) ||
      (process.called != nullptr && agreement.outcome() != Agreement::Outcome::pending);
  if (due && !std::exchange(process.review_posted, true)) {
    send(*process.jobs, {Packet::Kind::review});
  }
}

void Cluster::carry_out_gate_actions(Process& process) {
  const Gate& gate = process.gate;
  if (std::exchange(process.reported_epoch, gate.epoch()) != gate.epoch() &&
      (process.rank == 0 || gate.state() == Gate::State::open)) {
    say(process, "opens an epoch");
    process.agreement.on_epoch();
    after_input(process);
    observer_.on_epoch(process);
  }
  for (Gate::Action& action : actions_) {
    Pipe* pipe = process.original->incoming[static_cast<std::size_t>(action.to_rank)];
    if (pipe == nullptr) continue;
    send(*pipe->back, {Packet::Kind::gate, {}, &gate_notes_.emplace_back(std::move(action.note))});
  }
  actions_.clear();
}

void Cluster::review(Process& process) {
  Agreement& agreement = process.agreement;
  process.review_posted = false;
  send_notes(process);
  if (process.candidate != nullptr && process.candidate->lineup == agreement.joined()) {
    close(process.joined);
    process.joined = std::exchange(process.candidate, nullptr);
  }
  if (process.joined != nullptr && process.joined->lineup != agreement.joined()) {
    close(process.joined);
  }
  if (process.candidate != nullptr && process.candidate->lineup != agreement.candidate()) {
    close(process.candidate);
  }
  if (process.candidate == nullptr && agreement.candidate() && process.called != nullptr) {
    process.candidate = &members_.emplace_back(Member{&process, agreement.candidate()});
    agreement.on_opened(*process.candidate->lineup);
    report_formed(*process.candidate);
    after_input(process);
    dial(process);
    return;
  }
  if (process.called == nullptr || agreement.outcome() == Agreement::Outcome::pending) return;
  process.called = nullptr;
  process.outcome = agreement.outcome();
  if (process.outcome == Agreement::Outcome::settled && process.joined == nullptr) {
    process.outcome = Agreement::Outcome::left_out;
  }
  say(process, "its shrink ends with outcome ", static_cast<int>(process.outcome));
  if (process.outcome != Agreement::Outcome::settled) return observer_.on_outcome(process);

  Member& member = *process.joined;
  process.results.push_back(member.lineup);
  observer_.on_outcome(process);
  for (Pipe* pipe : member.incoming) {
    if (pipe != nullptr) send(*pipe->back, {Packet::Kind::share, {}, {}, member.lineup.get()});
  }
  add_share(member, process.rank, member.lineup.get());
}

void Cluster::stop_collectives(Process& process) {
  if (process.original == nullptr) return;
  process.gate.stop({Errc::cancelled, process.rank}, actions_);
  carry_out_gate_actions(process);
}

void Cluster::shrink(Process& process, Member& world, ShrinkTerms terms) {
  review(process);
  if (world.closed || process.called != nullptr) return;
  say(process, "calls shrink on ", world.lineup ? "its shrunk world" : "the original");
  if (!world.lineup) stop_collectives(process);
  RankSet ranks(size_);
  RankSet reachable(size_);
  for (int rank = 0; rank < size_; ++rank) {
    if (world.lineup && !world.lineup->ranks.has(rank)) continue;
    ranks.add(rank);
    if (rank == process.rank || world.incoming[static_cast<std::size_t>(rank)] != nullptr) {
      reachable.add(rank);
    }
  }
  process.called = &world;
  process.outcome = Agreement::Outcome::pending;
  process.agreement.call(std::move(terms), std::move(ranks), std::move(reachable));
  review(process);
}

void Cluster::give_up(Process& process) {
  if (process.called != nullptr && process.agreement.outcome() == Agreement::Outcome::pending) {
    say(process, "gives its shrink up");
    process.called = nullptr;
    process.agreement.give_up();
  }
  review(process);
}

void Cluster::regroup(Process& process) {
  if (process.original == nullptr) return;
  give_up(process);
  say(process, "calls regroup");
  process.agreement.regroup();
  review(process);
  process.gate.regroup(actions_);
  carry_out_gate_actions(process);
}

void Cluster::leave_original(Process& process) {
  give_up(process);
  if (process.joined == nullptr) return;
  say(process, "leaves the original");
  stop_collectives(process);
  close(process.original);
}

}  // namespace manyworld::detail::sim
