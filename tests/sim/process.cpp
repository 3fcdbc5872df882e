// A simulated process with one manager.
#include "process.hpp"

#include "core/lock.hpp"
#include "gpu/memory.hpp"
#include "simulation.hpp"
#include "worlds/runtime/inbox.hpp"

namespace manyworld::detail::sim {

Process::Process(int rank, int machine) : rank_(rank), machine_(machine) {
  scheduler().run_in(*this, [&] {
    loop = std::make_shared<ControlLoop>(nullptr);
    const auto sink = [](LogLevel /*level*/, std::string_view line) { trace({}, "log: ", line); };
    log = std::make_shared<Log>(sink, LogLevel::warning, nullptr);
    budget = std::make_shared<MemoryBudget>(plan().memory_limit);
    spares = make_ageing_spares(*loop, budget);
    inbox = InboxImpl::make(*loop, std::make_shared<SerialQueue>());
  });
}

void Process::exit(Exit how) {
  exited_ = true;
  Network& network = simulation().network;
  for (Socket& socket : network.sockets()) {
    if (&socket.owner->process() != this || socket.closed) continue;
    if (how == Exit::power_cut && socket.far != nullptr) socket.far->dead = true;
    if (how == Exit::crash_with_reset && socket.far != nullptr) network.reset(*socket.far);
    network.close(socket);
  }
  // Nobody learns how these end, so one that was being given up may be missing.
  for (SendRecord* send : unfinished_sends) {
    send->may_be_missing = send->may_be_missing || send->cancelled || send->deadline <= now();
  }
  scheduler().run_in(*this, [&] {
    for (Participant* participant : participants) participant->abort();
    inbox_closed = true;
    inbox->close();
  });
}

void Process::pause() {
  paused_ = true;
  paused_at_ = now();
  ++pauses_;
}

void Process::wake() {
  if (!std::exchange(paused_, false)) return;
  trace({}, "the process on machine ", machine_, " wakes");
  woke_at_ = now();
  time_paused_ += woke_at_ - paused_at_;
  scheduler().resume(*this);
}

void Process::release() {
  scheduler().run_in(*this, [&] {
    for (Participant* participant : participants) participant->release();
    inbox.reset();
    spares.reset();
    log.reset();
  });
}

void Process::post(Job job) {
  if (posted_.empty()) scheduler().after(rng().spread(1us, 100us), this, [this] { run_posted(); });
  posted_.push_back(std::move(job));
}

void Process::run_posted() {
  const NoUserCode control_thread;
  for (const Job& job : std::exchange(posted_, {})) job();
}

bool Process::runs_short() {
  if (now() >= short_until || !rng().one_in(3)) return false;
  note_injected_failure();
  return true;
}

ProcessTime Process::time() const {
  return {now(), now().time_since_epoch() - time_paused_, pauses_};
}

}  // namespace manyworld::detail::sim
