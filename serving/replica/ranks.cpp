// What a Server does about its group: rank 0 is in its pools only while the group is whole.
#include "fields.hpp"
#include "replica/server.hpp"

namespace manyworld::serving {

void Server::start_group() {
  const auto hook = [weak = weak_from_this()](auto action) {
    return [weak, action](const auto&... arguments) {
      if (const auto self = weak.lock()) std::invoke(action, *self, arguments...);
    };
  };
  const auto on_evicted = [](Server& self, const Error& error) {
    if (self.options_.on_evicted) self.on_evicted(error);
  };
  const auto warn = [](Server& self, const std::string& line) {
    self.manager_->log(LogLevel::warning, line);
  };
  group_ = std::make_shared<Group>(
      options_.group, Group::Hooks{hook(&Server::on_group_changed),
                                   hook([](Server& self) { self.lockstep_->watch(); }),
                                   hook(&Server::drain), hook(on_evicted), hook(warn)});
  lockstep_ = std::make_unique<Lockstep>(*group_, executor_);
  group_->start();
}

void Server::on_group_changed() {
  const Lock lock(mutex_);
  // Not left to the running thread, whose handler may take long to notice.
  if (group_->phase() == Group::Phase::lost) step_out();
  wake();
}

void Server::step_out() {
  awaits_group_ = true;
  welcomes_.clear();
  try {
    leave_pools();
  } catch (const std::bad_alloc&) {
    must_rejoin_ = true;
  }
}

bool Server::attend_group(Lock& lock, const Program& program, TimePoint until) {
  using Phase = Group::Phase;
  const Phase phase = group_->phase();
  if (std::optional<Result<void>> ended = group_->outcome()) {
    outcome_ = std::move(ended);
  } else if (closed_ || (draining_ && (phase == Phase::lost || phase == Phase::forming))) {
    outcome_ = eviction_ ? Result<void>(*eviction_) : Result<void>();
  } else if (phase == Phase::lost) {
    step_out();
    FieldWriter identity;
    identity(traits_.model, traits_.version, traits_.stage,
             std::holds_alternative<const BatchHandler*>(program.handler));
    unlocked(lock, [&] {
      lockstep_->reset();
      group_->form(identity.bytes);
    });
  } else if (phase != Phase::whole) {
    changed_.wait_until(lock, until);
  } else if (!group_->leads()) {
    unlocked(lock, [&] { lockstep_->follow(program, until); });
  } else if (!welcomes_.empty()) {
    answer_welcomes(lock, program);
  } else {
    if (std::exchange(awaits_group_, false) && !eviction_ && !draining_) join_pools();
    return true;
  }
  return false;
}

void Server::answer_welcomes(Lock& lock, const Program& program) {
  const auto welcomes = std::exchange(welcomes_, {});
  // After a freeze, rank 0 can reach a leader before it learns that the other ranks gave it up. The
  // leader would count that as a second loss, so an empty turn goes first.
  bool is_whole = false;
  unlocked(lock, [&] {
    Turn empty;
    std::vector<Progress> none;
    is_whole = lockstep_->lead(program, empty, none);
  });
  if (!is_whole) return step_out();
  for (const auto& [trailer, welcome] : welcomes) {
    const std::optional<std::size_t> session = session_in(welcome.from.world_name());
    if (session && welcome.from.connected() && !draining_) {
      sessions_[*session].on_welcome(welcome, trailer, traits_);
    }
  }
}

void Server::evict_group(const Event& closed) {
  {
    const Lock lock(mutex_);
    // The inbox would say so too late: once the group has broken up, the session is forgotten.
    if (session_in(closed.world.name())) receive(*closed.error);
  }
  group_->evict(*closed.error);
}

}  // namespace manyworld::serving
