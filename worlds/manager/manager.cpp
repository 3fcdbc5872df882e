// The manager: it holds the worlds and acceptors, and decides whom their listeners admit.
#include "worlds/manager/manager.hpp"

#include "core/access.hpp"
#include "core/memory_reserve.hpp"
#include "worlds/runtime/inbox.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

/// Runs `function`, and has any Exception that it throws name the world.
template <class F>
auto naming(const std::string& world, F&& function) {
  try {
    return std::forward<F>(function)();
  } catch (const Exception& exception) {
    Error error = exception.error();
    error.world = world;
    throw Exception(std::move(error));
  }
}

ListenerSettings listener_settings_for(const ManagerOptions& options) {
  // A name must fit into a hello.
  require_range("max_name_bytes", options.max_name_bytes, 1, HandshakeReader::max_packet_bytes / 2);
  require_range("max_handshakes", options.max_handshakes, 1, std::size_t{1} << 20U);
  return {Security::from(options), random_id(), options.max_name_bytes, options.max_handshakes,
          DescriptorBudget(options.descriptor_reserve)};
}

}  // namespace

void AcceptorImpl::close() {
  const auto manager = manager_.lock();
  if (manager && !manager->inherited()) manager->stop_accepting(*this);
}

std::shared_ptr<ManagerImpl> ManagerImpl::start(ManagerOptions options) {
  watch_for_forks();
  refill_memory_reserve();
  ListenerSettings listener_settings = listener_settings_for(options);
  if (options.max_callback_threads == 0) {
    throw_error(Errc::invalid_argument, "max_callback_threads must be at least 1");
  }
  auto manager = std::make_shared<ManagerImpl>();
  Services& services = manager->services_;
  services.activity = std::make_shared<Activity>();
  services.log =
      std::make_shared<Log>(std::move(options.log), options.log_level, services.activity);
  services.loop = std::make_shared<ControlLoop>([log = services.log](const std::string& what) {
    log->write(LogLevel::error, "the control thread caught an exception: ", what);
  });
  services.resolver = std::make_shared<Resolver>(services.loop);
  services.listener_pool = std::make_shared<ListenerPool>(services.loop, manager, services.log,
                                                          std::move(listener_settings));
  services.evictions = std::make_shared<Evictions>();
  services.places = std::make_shared<Places>(services.listener_pool->settings().descriptors);
  services.dial_queues = std::make_shared<DialQueue::ByAddress>();
  services.dial_warnings = std::make_shared<WarningLimit>();
  services.budget = std::make_shared<MemoryBudget>(options.memory_limit);
  services.spares = make_ageing_spares(*services.loop, services.budget);
  services.callback_threads = std::make_shared<ThreadQuota>(options.max_callback_threads);
  if (options.on_event) services.on_event = share_user_value(std::move(options.on_event));
  services.add_world = [weak = std::weak_ptr(manager)](const std::shared_ptr<WorldImpl>& world) {
    const auto self = weak.lock();
    if (!self) throw_error(Errc::closed, "the manager is closed");
    self->add_world(world);
  };
  services.forget_world = [weak = std::weak_ptr(manager)](const std::string& name) {
    if (const auto self = weak.lock()) self->forget_world(name);
  };
  services.on_deserted = [weak = std::weak_ptr(manager)](const std::string& name) {
    if (const auto self = weak.lock()) self->on_deserted(name);
  };
  manager->inbox_ = manager->make_inbox();
  return manager;
}

void ManagerImpl::add_world(const std::shared_ptr<WorldImpl>& world) {
  const Lock lock(mutex_);
  require_free(world->name());
  worlds_[world->name()] = {world, nullptr};
}

void ManagerImpl::forget_world(const std::string& name) {
  const Lock lock(mutex_);
  const auto entry = worlds_.extract(name);
  stop_counting(name, entry.mapped());
}

void ManagerImpl::stop_counting(const std::string& name, Entry& entry) {
  const std::shared_ptr<Accepted> accepted = std::move(entry.accepted);
  if (!accepted) return;
  --accepted->count;
  accepted->deserted.file(name, {});
}

void ManagerImpl::on_deserted(const std::string& name) {
  if (const auto accepted = review_remains(name)) close_deserted(*accepted, false);
}

std::shared_ptr<ManagerImpl::Accepted> ManagerImpl::review_remains(const std::string& name) {
  const auto world = find(name);
  const std::optional<Remains> remains = world ? world->remains() : std::nullopt;
  const Lock lock(mutex_);
  const auto found = worlds_.find(name);
  if (found == worlds_.end() || !found->second.accepted) return nullptr;
  found->second.accepted->deserted.file(name, remains);
  return found->second.accepted;
}

void ManagerImpl::close_deserted(Accepted& accepted, bool needs_room) {
  const auto locked = [this](const auto& query) {
    const Lock lock(mutex_);
    return query();
  };
  // Nothing says when the program has taken a world's last message, so a few are looked at in turn.
  for (int looked = 0; looked < 4; ++looked) {
    const auto name = locked([&] { return accepted.deserted.oldest(Remains::messages); });
    if (name) review_remains(*name);
  }
  while (const auto name = locked([&] { return accepted.deserted.next_to_close(needs_room); })) {
    const auto world = find(*name);
    if (!world) {
      locked([&] { accepted.deserted.file(*name, {}); });
      continue;
    }
    if (!world->close_if_deserted()) {
      review_remains(*name);
      continue;
    }
    needs_room = false;
    const Lock lock(mutex_);
    if (const auto found = worlds_.find(*name); found != worlds_.end()) {
      stop_counting(*name, found->second);
    }
  }
}

Inbox ManagerImpl::default_inbox() const { return Access::handle<Inbox>(inbox_); }

Work<Message> ManagerImpl::recv_any(const WaitOptions& options) const {
  return inbox_->recv_any(options);
}

void ManagerImpl::require_open() const {
  if (closed_) throw_error(Errc::closed, "the manager is closed");
}

void ManagerImpl::require_free(const std::string& name) const {
  require_open();
  if (!worlds_.contains(name)) return;
  throw_error(Errc::name_in_use,
              "this manager is already in a world of that name; wait for its leave() first");
}

WorldImpl::Plan ManagerImpl::make_plan(const WorldOptions& options) {
  const ListenerSettings& listener_settings = services_.listener_pool->settings();
  if (options.name.empty() || options.name.size() > listener_settings.max_name_bytes) {
    throw_error(Errc::invalid_argument, "a world's name has 1 to ",
                listener_settings.max_name_bytes, " bytes (max_name_bytes), not ",
                options.name.size());
  }
  Settings settings = check_options(options, services_.callback_threads);
  {
    const Lock lock(mutex_);
    require_open();
    if (!settings.inbox) settings.inbox = inbox_;
    if (!inboxes_.contains(settings.inbox)) {
      throw_error(Errc::invalid_argument, "the inbox belongs to another manager");
    }
    if (!options.socket_directory.empty()) socket_directories_.insert(options.socket_directory);
  }
  const Security& security = listener_settings.security;
  Communicator communicator(options, security.token_key && security.encrypt
                                         ? ConstBytes(std::as_bytes(std::span(*security.token_key)))
                                         : ConstBytes());

  std::shared_ptr<Listeners> listeners = open_listeners(settings);
  if (options.rank == 0 && listeners && settings.lookup) {
    settings.listing =
        Listing{listener_settings.id,
                addresses_to_publish(settings, settings.interface, listeners->first())};
    settings.address = settings.listing->addresses.front();
    // Publish now, so that `join` fails if the file cannot be written. A store may not be up yet,
    // so that is left to the Publisher.
    if (settings.lookup->is_file()) settings.lookup->publish(*settings.listing, false);
  } else if (options.rank == 0 && listeners && settings.address.port == 0) {
    settings.address.port = listeners->first().port();
  }
  return {std::move(settings), std::move(communicator), std::move(listeners), random_id()};
}

std::shared_ptr<Listeners> ManagerImpl::open_listeners(const Settings& settings) const {
  ListenerPool& pool = *services_.listener_pool;
  const bool host = settings.options.rank == 0;
  // Nobody dials the highest rank.
  if (settings.options.rank == settings.options.size - 1) return nullptr;
  if (const auto& chosen = settings.listen_address) {
    const std::uint16_t usual_port = host ? settings.address.port.value_or(0) : 0;
    return pool.open_at(chosen->host, chosen->port.value_or(usual_port));
  }
  // Another rank listens once it knows from which address it reaches the host.
  if (!host) return nullptr;
  if (!settings.lookup) return pool.open_for_host(settings.address);
  return settings.interface ? pool.open_for_member(*settings.interface) : pool.open_everywhere();
}

std::shared_ptr<WorldImpl> ManagerImpl::join(const WorldOptions& options) {
  return naming(options.name, [&] {
    if (inherited()) throw Exception(forked_error());
    {
      const Lock lock(mutex_);
      require_free(options.name);
    }
    WorldImpl::Plan plan = make_plan(options);
    Lock lock(mutex_);
    require_free(options.name);
    auto world = WorldImpl::make(std::move(plan), services_);
    worlds_[options.name] = {world, nullptr};
    lock.unlocked([&] { world->start(); });
    return world;
  });
}

std::shared_ptr<AcceptorImpl> ManagerImpl::accept(const AcceptOptions& options) {
  return naming(options.pattern, [&] {
    if (inherited()) throw Exception(forked_error());
    if (options.pattern.empty()) throw_error(Errc::invalid_argument, "the pattern is empty");
    if (options.size < 2) {
      throw_error(Errc::invalid_argument, "an accepted world has size 2 or more, not ",
                  options.size);
    }
    if (options.max_worlds == 0)
      throw_error(Errc::invalid_argument, "max_worlds must be at least 1");
    WorldOptions model = options.world;
    model.name = options.pattern;
    model.rank = 0;
    model.size = options.size;
    model.address = options.address;
    // A lookup lists worlds by name, and accepted worlds get theirs only when a member dials.
    model.lookup.clear();
    WorldImpl::Plan plan = make_plan(model);
    auto handle = std::make_shared<AcceptorImpl>(weak_from_this(), plan.settings.address.text());
    const Lock lock(mutex_);
    require_open();
    accept_rules_.push_back(std::make_unique<AcceptRule>(
        AcceptRule{handle, options.pattern, options.max_worlds, std::move(plan)}));
    return handle;
  });
}

void ManagerImpl::stop_accepting(const AcceptorImpl& handle) {
  const Lock lock(mutex_);
  std::erase_if(accept_rules_, [&](const auto& each) { return each->handle.get() == &handle; });
}

const ManagerImpl::AcceptRule* ManagerImpl::accept_rule_for(const Hello& hello,
                                                            const Endpoint& local) const {
  if (hello.world.empty()) return nullptr;
  const auto found = std::ranges::find_if(accept_rules_, [&](const auto& each) {
    return each->plan.listeners->covers(local) && matches_pattern(each->pattern, hello.world);
  });
  return found != accept_rules_.end() ? found->get() : nullptr;
}

HelloReply ManagerImpl::evaluate_hello(const Hello& hello, const Endpoint& local) {
  if (const std::size_t most = services_.listener_pool->settings().max_name_bytes;
      hello.world.size() > most) {
    return Refusal{RefusalCode::too_large, cat("the world's name has ", hello.world.size(),
                                               " bytes, and its max_name_bytes is ", most)};
  }
  if (services_.evictions->contains(hello.incarnation)) {
    return Refusal{RefusalCode::evicted, "this member has been evicted"};
  }
  if (const auto world = find(hello.world)) return world->evaluate_hello(hello, local);

  Lock lock(mutex_);
  const AcceptRule* rule = accept_rule_for(hello, local);
  if (rule == nullptr) {
    return Refusal{RefusalCode::unknown_world,
                   cat("unknown world: it does not host ", quoted(hello.world), " yet")};
  }
  if (auto refusal = check_hello(rule->plan.settings, rule->plan.communicator, hello))
    return std::move(*refusal);
  // The rule can be closed while the mutex is not held.
  Terms terms = terms_for(rule->plan.settings, rule->plan.communicator, 0);
  const std::size_t max_worlds = rule->max_worlds;
  const std::shared_ptr<Accepted> accepted = rule->accepted;
  if (accepted->count >= max_worlds) lock.unlocked([&] { close_deserted(*accepted, true); });
  if (accepted->count < max_worlds) return terms;

  std::string reason = cat("it has accepted max_worlds (", max_worlds, ") already");
  if (const std::size_t unread = accepted->deserted.size(); unread != 0) {
    reason += cat(", and ", unread, " of them only hold messages that it has not received");
  }
  return lock.unlocked([&] { return refuse_as_busy(hello, std::move(reason)); });
}

std::optional<Refusal> ManagerImpl::check_room(const Hello& hello) {
  Places& places = *services_.places;
  const TimePoint now = Clock::now();
  // The handshake has its descriptors already.
  if (places.is_kept({hello.world, hello.rank}, now) || places.has_room_for_newcomer(0, now)) {
    return {};
  }
  // A member that connects anew takes the place of its own session.
  if (const auto world = find(hello.world); world && world->peer(hello.rank)) return {};
  return refuse_as_busy(hello, "it " + places.budget().explain());
}

Refusal ManagerImpl::refuse_as_busy(const Hello& hello, std::string reason) {
  if (refusal_warnings_.allows(Clock::now())) {
    services_.log->write(LogLevel::warning, "world ", quoted(hello.world), ": rank ", hello.rank,
                         ", pid ", hello.pid, ", has to wait for this process: ", reason);
  }
  return {RefusalCode::busy, std::move(reason)};
}

void ManagerImpl::admit(const Hello& hello, const Terms& terms, Connection connection) {
  std::shared_ptr<WorldImpl> world;
  {
    const Lock lock(mutex_);
    if (const auto found = worlds_.find(hello.world); found != worlds_.end()) {
      world = found->second.world;
      if (found->second.accepted) found->second.accepted->deserted.file(hello.world, {});
    } else if (const AcceptRule* rule = accept_rule_for(hello, connection.local)) {
      const WorldImpl::Plan& model = rule->plan;
      WorldImpl::Plan plan{model.settings, model.communicator.fresh(), model.listeners,
                           terms.incarnation, true};
      plan.settings.options.name = hello.world;
      world = WorldImpl::make(std::move(plan), services_);
      worlds_[hello.world] = {world, rule->accepted};
      ++rule->accepted->count;
    }
  }
  if (world) world->admit(hello, terms, std::move(connection));
}

std::vector<std::string> ManagerImpl::socket_directories() {
  const Lock lock(mutex_);
  return {socket_directories_.begin(), socket_directories_.end()};
}

void ManagerImpl::on_refused(const Hello& hello, const Refusal& refusal) {
  if (const auto world = find(hello.world)) world->on_refused(hello, refusal);
}

std::shared_ptr<WorldImpl> ManagerImpl::find(std::string_view name) {
  if (inherited()) return nullptr;
  const Lock lock(mutex_);
  const auto found = worlds_.find(name);
  return found != worlds_.end() ? found->second.world : nullptr;
}

std::shared_ptr<InboxImpl> ManagerImpl::make_inbox() {
  if (inherited()) throw Exception(forked_error());
  const Lock lock(mutex_);
  require_open();
  auto inbox = InboxImpl::make(
      *services_.loop, std::make_shared<SerialQueue>(
                           services_.activity,
                           [log = services_.log](const auto& what) {
                             log->write(LogLevel::error, "a callback of recv_any threw: ", what);
                           },
                           services_.callback_threads));
  if (inboxes_.size() >= sweep_inboxes_at_) {
    std::erase_if(inboxes_, [](const auto& other) { return other.expired(); });
    sweep_inboxes_at_ = 2 * inboxes_.size();
  }
  inboxes_.insert(inbox);
  return inbox;
}

std::vector<std::shared_ptr<WorldImpl>> ManagerImpl::worlds() {
  const Lock lock(mutex_);
  std::vector<std::shared_ptr<WorldImpl>> all;
  all.reserve(worlds_.size());
  for (const auto& [name, entry] : worlds_) all.push_back(entry.world);
  return all;
}

ManagerStatus ManagerImpl::status() {
  if (inherited()) return {};
  ManagerStatus status{{}, services_.listener_pool->addresses()};
  for (const auto& world : worlds()) status.worlds.push_back(world->status());
  const Lock lock(mutex_);
  status.not_ready = not_ready_;
  status.memory = {services_.budget->limit(), services_.budget->claimed(),
                   services_.spares->held_bytes()};
  return status;
}

void ManagerImpl::set_not_ready(std::string reason) {
  if (inherited()) return;
  const Lock lock(mutex_);
  not_ready_ = std::move(reason);
}

Result<void> ManagerImpl::close(std::optional<Duration> timeout,
                                const std::function<bool()>& interrupted) {
  std::optional<TimePoint> deadline;
  if (timeout) deadline = deadline_after(timeout);
  bool hurried = false;
  const auto ask = [&] { return hurried = interrupted(); };
  std::vector<Error> errors = leave_all(deadline, interrupted ? std::function(ask) : nullptr);
  stop(hurried ? Clock::now() : deadline);
  if (errors.empty()) return {};
  Error& first = errors.front();
  constexpr std::size_t max_named = 8;
  for (std::size_t i = 1; i < std::min(errors.size(), max_named); ++i) {
    first.cause += "; " + errors[i].message();
  }
  if (errors.size() > max_named) {
    first.cause += cat("; and likewise in ", errors.size() - max_named, " more worlds");
  }
  return std::move(first);
}

void ManagerImpl::close_and_log() {
  for (const Error& error : leave_all({}, nullptr)) {
    services_.log->write(LogLevel::error, error.message());
  }
  stop({});
}

std::vector<Error> ManagerImpl::leave_all(std::optional<TimePoint> deadline,
                                          const std::function<bool()>& interrupted) {
  Inboxes inboxes;
  {
    const Lock lock(mutex_);
    closed_ = true;
    accept_rules_.clear();
    inboxes = inboxes_;
  }
  std::vector<Work<void>> leaves;
  for (const auto& world : worlds()) leaves.push_back(world->leave(deadline));
  for (const auto& weak : inboxes) {
    if (const auto inbox = weak.lock()) inbox->close();
  }
  // Each world ends its own leave, whatever its peers do.
  std::vector<Error> errors;
  bool interruptible = interrupted != nullptr;
  for (Work<void>& leave : leaves) {
    while (interruptible && !leave.wait_for(25ms)) {
      if (!interrupted()) continue;
      interruptible = false;
      for (const auto& world : worlds()) world->leave(Clock::now()).on_done([](const auto&) {});
    }
    if (Result<void> left = leave.wait(); !left) errors.push_back(std::move(left).error());
  }
  return errors;
}

void ManagerImpl::stop(std::optional<TimePoint> deadline) {
  constexpr Duration longest_wait_for_callbacks = 5s;
  {
    const Lock lock(mutex_);
    if (stopped_) return;
  }
  services_.loop->stop();
  // Its timer would keep the loop's descriptors open. Each world has taken its own spares along.
  services_.spares->set_alarm(nullptr);
  const TimePoint now = Clock::now();
  services_.activity->wait_idle(
      std::max(deadline.value_or(now + longest_wait_for_callbacks), now + 100ms));
  retire_idle_workers();
  const Lock lock(mutex_);
  stopped_ = true;
}

}  // namespace manyworld::detail
