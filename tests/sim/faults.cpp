// The faults of a schedule, and the supervisor that starts processes and joins worlds.
#include "faults.hpp"

#include "worlds/runtime/inbox.hpp"

namespace manyworld::detail::sim {
namespace {

/// Mostly around the timeout, where it matters which side notices first.
Duration random_length() {
  return rng().spread(rng().one_in(2) ? 100us : plan().timeout / 2, 2 * plan().timeout);
}

/// One of its connections, or null.
Socket* random_socket(const Participant& member) {
  std::vector<Socket*> open;
  for (Socket& socket : simulation().network.sockets()) {
    if (socket.owner == &member && !socket.closed && socket.far != nullptr) open.push_back(&socket);
  }
  return rng().among(open);
}

}  // namespace

Faults::Faults() : mixed_timeouts_(rng().one_in(12)), longest_timeout_(plan().timeout) {
  for (const Fault kind :
       {&Faults::crash, &Faults::cut_power, &Faults::leave, &Faults::pause, &Faults::pause_all,
        &Faults::partition, &Faults::partition, &Faults::half_open, &Faults::reset, &Faults::reset,
        &Faults::start_rival, &Faults::evict, &Faults::run_short, &Faults::run_short}) {
    if (rng().one_in(3)) kinds_.push_back(kind);
  }
  if (plan().inbox && rng().one_in(16)) kinds_.push_back(&Faults::close_inbox);
  for (int rank = 0; rank < plan().sizes[0]; ++rank) {
    scheduler().after(rng().spread(10us, 20ms), nullptr, [this, rank] { fill_vacancies_in(rank); });
  }
}

Participant* Faults::running_in(int world, int rank) {
  Participant* chosen = nullptr;
  int candidates = 0;
  for (Participant* each : simulation().participants) {
    if (each->world() != world || each->rank() != rank || !each->process().running()) continue;
    if (each->closed() && !rng().one_in(16)) continue;
    if (rng().one_in(++candidates)) chosen = each;
  }
  return chosen;
}

void Faults::join(Process& process, int world) {
  const int rank = process.rank();
  // A successor often gets its predecessor's port, and the host always does.
  const bool same_port =
      rank == 0 || (rng().one_in(2) && simulation().listener_on(world, rank) == nullptr);
  const Participant::Setup setup{
      .world = world,
      .incarnation = static_cast<std::uint64_t>(world) * Incarnation::per_world +
                     static_cast<std::uint64_t>(rank) * Incarnation::per_rank +
                     ++incarnations_[world][rank],
      .port = same_port ? rank : ++last_port_,
      .timeout = plan().timeout * (mixed_timeouts_ && rng().one_in(3) ? 5 : 1),
      .limits_tensors = rng().one_in(3)};
  longest_timeout_ = std::max(longest_timeout_, setup.timeout);
  Participant& member = *participants_.emplace_back(std::make_shared<Participant>(process, setup));
  simulation().participants.push_back(&member);
  process.participants.push_back(&member);
  scheduler().run_in(process, [&] { member.start(); });
}

void Faults::fill_vacancies_in(int rank) {
  for (int world = 0; world < plan().worlds && restarts_; ++world) {
    const auto claims_it = [&](const Participant* each) {
      return each->world() == world && each->rank() == rank && !each->closed();
    };
    if (rank >= plan().sizes[world] || std::ranges::any_of(simulation().participants, claims_it)) {
      continue;
    }
    Process*& process = processes_[rank];
    if (process == nullptr || process->exited()) {
      process = &simulation().processes.emplace_back(rank, rank);
    }
    if (process->paused()) return;
    count(Counter::restart, incarnations_[world][rank] != 0);
    join(*process, world);
  }
}

void Faults::fill_vacancies() {
  for (int rank = 0; rank < plan().sizes[0]; ++rank) fill_vacancies_in(rank);
}

void Faults::restart_later(int rank) {
  scheduler().after(rng().spread(10us, 2 * plan().timeout), nullptr,
                    [this, rank] { fill_vacancies_in(rank); });
}

void Faults::inject(int world) {
  Participant* victim = running_in(world, rng().below(plan().sizes[world]));
  if (victim == nullptr || victim->closed()) return fill_vacancies();
  if (!kinds_.empty()) (this->*kinds_[rng().index_below(kinds_.size())])(*victim);
}

void Faults::stop() {
  simulation().faults_are_over = true;
  for (Process& process : simulation().processes) {
    process.wake();
    process.short_until = {};
  }
  for (int from = 0; from < max_machines; ++from) {
    for (int to = 0; to < max_machines; ++to) simulation().network.heal(from, to);
  }
}

void Faults::crash(Participant& victim) {
  victim.log("FAULT: its process crashes");
  count(Counter::crash);
  count(Counter::host_lost, victim.rank() == 0);
  victim.process().exit(rng().one_in(2) ? Process::Exit::crash : Process::Exit::crash_with_reset);
  restart_later(victim.rank());
}

void Faults::cut_power(Participant& victim) {
  victim.log("FAULT: its machine loses power, and nobody is told");
  count(Counter::power_cut);
  count(Counter::host_lost, victim.rank() == 0);
  victim.process().exit(Process::Exit::power_cut);
  restart_later(victim.rank());
}

void Faults::leave(Participant& victim) {
  count(Counter::leave);
  const std::optional<Duration> timeout =
      rng().one_in(3) ? std::optional(rng().spread(10us, 20ms)) : std::nullopt;
  scheduler().run_in(victim.process(), [&] { victim.leave(timeout); });
  restart_later(victim.rank());
}

void Faults::pause(Participant& victim) {
  victim.log("FAULT: its process is paused");
  count(Counter::pause);
  victim.process().pause();
  scheduler().after(random_length(), nullptr, [&victim] { victim.process().wake(); });
}

void Faults::pause_all(Participant& /*victim*/) {
  trace({}, "FAULT: every process is paused");
  count(Counter::pause_of_all);
  const Duration length = random_length();
  for (Process& process : simulation().processes) {
    if (!process.running()) continue;
    process.pause();
    scheduler().after(length + rng().spread(1us, 10ms), nullptr, [&process] { process.wake(); });
  }
}

void Faults::partition(Participant& victim) {
  const int size = victim.size();
  const bool from_all = rng().one_in(3);
  const int chosen = (victim.rank() + rng().between(1, size - 1)) % size;
  const bool outwards = !rng().one_in(3);
  const bool inwards = !outwards || rng().one_in(2);
  count(outwards && inwards ? Counter::partition : Counter::one_way_partition);
  const Duration length = random_length();
  const auto cut = [&](int from, int to) {
    trace({}, "FAULT: nothing gets from machine ", from, " to ", to, " for ", length);
    simulation().network.cut(from, to);
    scheduler().after(length, nullptr, [from, to] { simulation().network.heal(from, to); });
  };
  for (int other = 0; other < size; ++other) {
    if (other == victim.rank() || (!from_all && other != chosen)) continue;
    if (outwards) cut(victim.process().machine(), other);
    if (inwards) cut(other, victim.process().machine());
  }
}

// The pair is back within a few round trips, which races with all that the loss sets off.
void Faults::reset(Participant& victim) {
  Socket* socket = random_socket(victim);
  if (socket == nullptr) return;
  victim.log("FAULT: its connection with ", socket->far->owner->who(), " is reset");
  count(Counter::reset);
  simulation().network.reset(*socket);
  simulation().network.reset(*socket->far);
}

// As when a NAT forgets the connection: one end may get a reset, and the other never hears again.
void Faults::half_open(Participant& victim) {
  Socket* socket = random_socket(victim);
  if (socket == nullptr) return;
  victim.log("FAULT: its connection with ", socket->far->owner->who(), " goes half open");
  count(Counter::half_open_link);
  socket->far->dead = true;
  if (rng().one_in(2)) {
    socket->dead = true;
  } else {
    simulation().network.reset(*socket);
  }
}

void Faults::start_rival(Participant& victim) {
  const int rank = rng().between(1, victim.size() - 1);
  trace({}, "FAULT: a second process claims rank ", rank);
  count(Counter::rival);
  join(simulation().processes.emplace_back(rank, max_ranks + rank), victim.world());
}

void Faults::evict(Participant& victim) {
  SessionRecord* session = victim.with(rng().below(victim.size())).latest;
  if (session == nullptr) return;
  victim.log("FAULT: evicts ", session->peer().who());
  count(Counter::eviction);
  scheduler().run_in(victim.process(), [&] { victim.evict(*session); });
}

void Faults::run_short(Participant& victim) {
  const Duration length = rng().spread(1ms, 100ms);
  victim.log("FAULT: its process is short of memory and threads for ", length);
  victim.process().short_until = now() + length;
}

void Faults::close_inbox(Participant& victim) {
  victim.log("FAULT: its process closes the inbox");
  Process& process = victim.process();
  process.inbox_closed = true;
  scheduler().run_in(process, [&] { process.inbox->close(); });
}

}  // namespace manyworld::detail::sim
