// DeathWatch: how the two ends of a session, if they are on one machine, swap their beacons.
#include "link/death_watch.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "link/beacon.hpp"
#include "link/death_watcher.hpp"

namespace manyworld::detail {
namespace {

/// Tells whether a peer is another process on this machine. It only saves attempts that are bound
/// to fail, so a peer's claim need not be trusted. A pid would not do for `process`, since each
/// container has its own.
struct ProcessLocation {
  /// Empty if it is unknown.
  std::string machine = boot_id();
  std::uint64_t process = random_id();

  static std::string boot_id() {
    const Fd file =
        Fd::open([] { return open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC); });
    std::array<char, 36> text{};
    const ssize_t got = file ? read(file.get(), text.data(), text.size()) : 0;
    return {text.data(), static_cast<std::size_t>(std::max<ssize_t>(got, 0))};
  }
};

}  // namespace

DeathWatch::DeathWatch(std::string socket_directory, Job on_death)
    : socket_directory_(std::move(socket_directory)), on_death_(std::move(on_death)) {}

DeathWatch::~DeathWatch() = default;

void DeathWatch::write_first_step(ByteWriter& body) {
  const auto& own = per_process<ProcessLocation>();
  body.put(Step::here, own.machine, own.process);
}

bool DeathWatch::on_step(ByteReader& body, ByteWriter& answer) {
  const auto step = body.get<Step>();
  if (step > Step::delivered || step <= last_step_) return false;
  last_step_ = step;
  try {
    if (step == Step::here) on_here(body, answer);
    if (step == Step::ask) on_ask(body, answer);
    if (step == Step::delivered) on_delivered(body);
  } catch (const std::runtime_error&) {
    // Another network namespace, an old kernel, or a lack of descriptors or threads.
    if (step == Step::ask) answer.put(Step::delivered, false);
  }
  claim_.set(0);
  if (step == Step::delivered) rendezvous_.reset();
  return true;
}

void DeathWatch::on_here(ByteReader& body, ByteWriter& answer) {
  const auto& own = per_process<ProcessLocation>();
  const std::string_view machine = body.text();
  const bool elsewhere = !machine.empty() && !own.machine.empty() && machine != own.machine;
  if (body.get<std::uint64_t>() == own.process || elsewhere) return;
  const Ticket& ticket = rendezvous_.emplace(socket_directory_).ticket();
  answer.put(Step::ask, ticket.name, ticket.secret, ticket.in_directory);
}

void DeathWatch::on_ask(ByteReader& body, ByteWriter& answer) {
  const Ticket ticket{body.get<std::uint64_t>(), body.get<std::uint64_t>(), body.get<bool>()};
  const Fd socket = Rendezvous::visit(ticket, socket_directory_);
  beacon_ = Beacon::share();
  Rendezvous::deliver(socket, ticket, beacon_->memory());
  answer.put(Step::delivered, true);
}

void DeathWatch::on_delivered(ByteReader& body) {
  if (!body.get<bool>() || !rendezvous_) return;
  watcher_ = std::make_unique<DeathWatcher>(rendezvous_->collect().descriptor, on_death_);
}

bool DeathWatch::watching() const noexcept { return watcher_ && watcher_->armed(); }

}  // namespace manyworld::detail
