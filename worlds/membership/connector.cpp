// Binds a world's MembershipView and Directory to real dials and handshakes.
#include "worlds/membership/connector.hpp"

namespace manyworld::detail {

using namespace std::chrono_literals;

Terms terms_for(const Settings& settings, const Communicator& communicator,
                std::uint64_t incarnation) {
  const WorldOptions& options = settings.options;
  std::string veto;
  if (!options.shared_memory) veto = cat("rank ", options.rank, " has shared_memory off");
  if (options.backend == Backend::tcp) veto = "the backend is tcp";
  return {incarnation, settings.timeout, std::move(veto), options.socket_directory,
          communicator.profile()};
}

std::optional<Refusal> check_hello(const Settings& settings, const Communicator& communicator,
                                   const Hello& hello) {
  const WorldOptions& own = settings.options;
  if (hello.to_rank != own.rank) {
    return Refusal{RefusalCode::unknown_world,
                   cat("it is rank ", own.rank, " of that world, not rank ", hello.to_rank)};
  }
  // Before the size and the backend. Another job may well have others, and their refusals are
  // final.
  if (!hello.job.empty() && !own.job.empty() && hello.job != own.job) {
    return Refusal{RefusalCode::other_job,
                   cat("the world belongs to job ", quoted(own.job), ", but rank ", hello.rank,
                       " belongs to job ", quoted(hello.job),
                       "; give each job its own port or file, or if the two are meant to meet, the "
                       "same id, as in MANYWORLD_JOB")};
  }
  if (hello.size != own.size) {
    return Refusal{RefusalCode::incompatible,
                   cat("the world has size ", own.size, ", but rank ", hello.rank, " has size ",
                       hello.size, "; give all members the same size")};
  }
  if (hello.backend != own.backend) {
    return Refusal{
        RefusalCode::incompatible,
        cat("the world has backend ", to_string(own.backend), ", but rank ", hello.rank,
            " has backend ", to_string(hello.backend), "; give all members the same backend")};
  }
  if (hello.rank <= own.rank || hello.rank >= own.size || hello.incarnation == 0) {
    return Refusal{RefusalCode::incompatible, cat("rank ", hello.rank, " is out of range")};
  }
  if (std::string objection = communicator.objection_to(hello.profile); !objection.empty()) {
    return Refusal{RefusalCode::incompatible, std::move(objection)};
  }
  return {};
}

template <class F>
void Connector::enter(const std::weak_ptr<Connector>& weak, F&& function) {
  const auto self = weak.lock();
  const auto world = self ? self->parts_.observer.lock() : nullptr;
  if (world) world->run_locked([&] { std::forward<F>(function)(*self); });
}

std::shared_ptr<Connector> Connector::make(Parts parts) {
  auto connector = std::make_shared<Connector>(std::move(parts));
  ControlLoop& loop = *connector->parts_.services.loop;
  connector->watchdog_ = Watchdog::make(loop);
  connector->timer_.emplace(loop, [weak = connector->weak_from_this()] {
    enter(weak, [](Connector& self) { self.tick(); });
  });
  return connector;
}

Connector::Connector(Parts parts)
    : parts_(std::move(parts)),
      settings_(parts_.context->settings),
      own_address_(settings_, parts_.services.listener_pool, std::move(parts_.listeners)),
      view_(settings_.options.rank, settings_.options.size, settings_.address.text()),
      sessions_(parts_.slots.size()),
      higher_ranks_missing_(settings_.options.size - 1 - settings_.options.rank) {
  if (settings_.options.rank == 0) directory_.emplace(settings_.options.size, parts_.incarnation);
}

void Connector::tick() {
  using Kind = MembershipView::Action::Kind;
  const auto observer = parts_.observer.lock();
  if (settings_.listing && !stopped_) keep_published();
  watch_own_address();
  while (!stopped_) {
    view_.tick(Clock::now(), actions_);
    if (actions_.empty()) return timer_->arm(view_.next_tick());
    for (const MembershipView::Action& action : std::exchange(actions_, {})) {
      if (stopped_) break;
      if (action.kind == Kind::dial) queue_dial(action);
      if (action.kind == Kind::formed) {
        has_formed_ = true;
        observer->on_formed();
      }
      if (action.kind == Kind::close) {
        observer->on_fatal_error(parts_.context->error(action.code, action.rank, action.text));
      }
      if (action.kind == Kind::end_session) {
        const auto session = sessions_[static_cast<std::size_t>(action.rank)];
        if (session) session->end_as_lost("another process now holds it");
        reap(action.rank);
      }
    }
  }
}

void Connector::stop() {
  if (std::exchange(stopped_, true)) return;
  dials_.clear();
  move_dial_.reset();
  publisher_.reset();
  timer_.reset();
  address_timer_.reset();
  own_address_.stop_listening();
  if (parts_.context->accepted) return;
  for (int rank = 0; rank < settings_.options.size; ++rank) {
    parts_.services.places->release(holder(rank));
  }
}

void Connector::keep_published() {
  if (!publisher_) {
    // A leave waits for the write, which would otherwise bring back a file that was then deleted.
    publisher_ = std::make_shared<Publisher>(
        parts_.services.resolver, *settings_.lookup, *settings_.listing,
        [context = parts_.context] { return Context::count_as_resource(context); });
    publisher_->start(*parts_.services.loop, [weak = weak_from_this()](const std::string& failure) {
      enter(weak, [&](Connector& self) {
        if (std::exchange(self.publishing_failure_, failure) == failure || failure.empty()) return;
        // A store may come and go with the process that holds it.
        const LogLevel level =
            self.settings_.lookup->is_file() ? LogLevel::warning : LogLevel::info;
        self.parts_.context->write_log(level, "still trying; ", failure);
      });
    });
  }
  publisher_->set_needed(higher_ranks_missing_ != 0);
}

// A member that moves away from the host loses that session, and its next hello has the new
// address. But a session in shared memory outlasts the move, and a listing is written only once.
void Connector::watch_own_address() {
  const bool may_go_stale = directory_ ? settings_.listing.has_value() : sessions_[0] != nullptr;
  if (stopped_ || !may_go_stale || higher_ranks_missing_ == 0) return;
  if (!address_timer_) {
    address_timer_.emplace(*parts_.services.loop, [weak = weak_from_this()] {
      enter(weak, [](Connector& self) { self.on_address_timer(); });
    });
  }
  address_timer_->arm(deadline_after(500ms));
}

void Connector::on_address_timer() {
  if (stopped_) return;
  watch_own_address();
  try {
    if (publisher_) publisher_->set_addresses(own_address_.current_listing());
    if (directory_ || !sessions_[0] || move_dial_) return;
    if (move_untold_ || own_address_.has_moved()) tell_host_of_move();
  } catch (const Exception& error) {
    parts_.context->write_log(LogLevel::info, "still trying; ", error.error().cause);
  }
}

// It takes a dial to find out from which address the host is reached now.
void Connector::tell_host_of_move() {
  move_untold_ = true;
  DialPlan plan = plan_dial(0, 0, settings_.address.text());
  plan.hello = [usual = std::move(plan.hello)](const Endpoint& local) {
    Hello hello = usual(local);
    hello.has_moved = true;
    return hello;
  };
  plan.on_answered = [] {};
  plan.on_failed = [weak = weak_from_this()](const Refusal& refusal) {
    enter(weak, [&](Connector& self) {
      self.move_untold_ = refusal.code != RefusalCode::move_noted;
      self.move_dial_.reset();
      if (!self.move_untold_) self.parts_.context->write_log(LogLevel::info, refusal.text);
    });
  };
  plan.on_connected = [on_failed = plan.on_failed](Connection /*unasked*/) { on_failed({}); };
  move_dial_ = dial(*parts_.services.loop, *parts_.services.resolver, std::move(plan));
}

HelloReply Connector::note_move(const Hello& hello) {
  const auto& session = sessions_[static_cast<std::size_t>(hello.rank)];
  if (!directory_ || !session || session->identity().incarnation != hello.incarnation) {
    return Refusal{RefusalCode::not_yet, "it has no session with this member"};
  }
  directory_->move(hello.rank, hello.address, announcements_);
  announce();
  return Refusal{RefusalCode::move_noted,
                 cat("rank ", hello.rank, " has moved to ", printable(hello.address))};
}

void Connector::queue_dial(const MembershipView::Action& action) {
  const int rank = action.rank;
  Dialling& dialling = dials_[rank];
  dialling.exchange.reset();
  dialling.permit.reset();
  if (!dialling.queue || dialling.target.incarnation != action.incarnation ||
      dialling.target.text != action.text) {
    const std::string key = rank == 0 && settings_.lookup ? settings_.lookup->key() : action.text;
    dialling.queue = DialQueue::of(parts_.services.dial_queues, key, parts_.services.loop);
    dialling.target = action;
    dialling.unanswered = false;
  }
  dialling.turn = dialling.queue->ask(dialling.unanswered, [weak = weak_from_this(), rank] {
    enter(weak, [&](Connector& self) {
      std::optional<Refusal> refusal = self.start_dial(rank);
      if (!refusal) return;
      self.on_dial_failed(rank, std::move(*refusal));
      self.tick();
    });
  });
  if (!dialling.turn->has_come()) return;
  if (std::optional<Refusal> refusal = start_dial(rank)) on_dial_failed(rank, std::move(*refusal));
}

std::optional<Refusal> Connector::check_room_to_dial(int rank, Dialling& dialling) const {
  Places& places = *parts_.services.places;
  const TimePoint now = Clock::now();
  const bool returning = places.is_kept(holder(rank), now);
  if (returning) dialling.permit = places.permit_redial();
  if (returning ? dialling.permit != nullptr
                : places.has_room_for_newcomer(descriptors_per_handshake, now)) {
    return {};
  }
  const std::string reason = "this process " + places.budget().explain();
  // A shortage that is over by the next dial was only that of a crowd of handshakes.
  const bool lasting = view_.dial_failure(rank).ends_with(reason);
  if (!returning && lasting && parts_.services.dial_warnings->allows(now)) {
    parts_.context->write_log(LogLevel::warning, "cannot dial rank ", rank, " yet: ", reason);
  }
  return Refusal{returning ? RefusalCode::not_yet : RefusalCode::busy, reason};
}

std::optional<Refusal> Connector::start_dial(int rank) {
  Dialling& dialling = dials_.at(rank);
  const auto weak = weak_from_this();
  try {
    if (std::optional<Refusal> refusal = check_room_to_dial(rank, dialling)) return refusal;
    DialPlan plan = plan_dial(rank, dialling.target.incarnation, dialling.target.text);
    plan.on_answered = [weak, rank] {
      enter(weak, [&](Connector& self) {
        Dialling& answered = self.dials_.at(rank);
        answered.unanswered = false;
        answered.queue->on_answer();
      });
    };
    plan.on_connected = [weak, rank](Connection connection) {
      enter(weak, [&](Connector& self) { self.connect(rank, std::move(connection), {}); });
    };
    plan.on_failed = [weak, rank](const Refusal& refusal) {
      enter(weak, [&](Connector& self) {
        self.on_dial_failed(rank, refusal);
        self.tick();
      });
    };
    dialling.exchange = dial(*parts_.services.loop, *parts_.services.resolver, std::move(plan));
    dialling.unanswered = true;
    return {};
  } catch (const std::exception& error) {
    return Refusal{RefusalCode::not_yet, error.what()};
  }
}

DialPlan Connector::plan_dial(int rank, std::uint64_t incarnation, const std::string& address) {
  DialPlan plan;
  plan.target.security = parts_.services.listener_pool->settings().security;
  plan.target.socket_directory = settings_.options.socket_directory;
  plan.target.timeout = settings_.timeout;
  if (rank == 0 && settings_.lookup) {
    plan.target.lookup = settings_.lookup;
    plan.target.last_listing = last_listing_;
  } else {
    plan.target.address = parse_address(address, "the advertised address");
  }
  plan.terms = terms_for(settings_, parts_.context->communicator, parts_.incarnation);
  plan.hello = [weak = weak_from_this(), rank, incarnation](const Endpoint& local) {
    Hello hello;
    enter(weak, [&](Connector& self) { hello = self.make_hello(rank, incarnation, local); });
    return hello;
  };
  plan.check_peer = [evictions =
                         parts_.services.evictions](std::uint64_t id) -> std::optional<Refusal> {
    if (!evictions->contains(id)) return {};
    return Refusal{RefusalCode::evicted, "it has been evicted"};
  };
  return plan;
}

Hello Connector::make_hello(int to_rank, std::uint64_t to_incarnation, const Endpoint& local) {
  const WorldOptions& own = settings_.options;
  Hello hello{.world = own.name, .size = own.size, .backend = own.backend, .rank = own.rank};
  hello.to_rank = to_rank;
  hello.to_incarnation = to_incarnation;
  hello.job = own.job;
  // Nobody dials the highest rank.
  if (to_rank == 0 && own.rank != own.size - 1) hello.address = own_address_.advertise(local);
  return hello;
}

void Connector::on_dial_failed(int rank, Refusal refusal) {
  if (const auto found = dials_.find(rank); found != dials_.end()) {
    Dialling& dialling = found->second;
    if (dialling.exchange && dialling.unanswered) dialling.queue->on_silence();
    dialling.exchange.reset();
    dialling.permit.reset();
    dialling.turn.reset();
  }
  // `unauthorized` and `wire_version` arrive unsealed, so anybody on the host's port can send them.
  // Before the first admission they mean a mistake in the set-up, and close the world. After it
  // they only cause another dial, so that a stranger cannot close a working world.
  const bool unauthorized = refusal.code == RefusalCode::unauthorized;
  if (refusal.code == RefusalCode::wire_version && admitted_) {
    refusal.code = RefusalCode::not_yet;
  }
  if (rank == 0 && ((unauthorized && !admitted_) || refusal.code == RefusalCode::too_large)) {
    return parts_.observer.lock()->on_fatal_error(
        parts_.context->error(error_code_of(refusal.code), rank, "refused by rank 0 at ",
                              settings_.address.text(), ": ", refusal.text));
  }
  if (rank != 0 && unauthorized && !has_formed_) {
    return parts_.observer.lock()->on_fatal_error(parts_.context->error(
        Errc::unauthorized, rank, "refused by rank ", rank, ": ", refusal.text));
  }
  // A member that was admitted before dials again, since another job may have taken the port of its
  // dead host for a while.
  const bool other_job = refusal.code == RefusalCode::other_job;
  if (other_job && !admitted_) refusal.code = RefusalCode::incompatible;
  const std::string before = view_.dial_failure(rank);
  view_.on_dial_failed(rank, refusal, Clock::now(), actions_);
  if (const std::string& now = view_.dial_failure(rank); now != before) {
    const bool surprising = unauthorized || other_job || refusal.code == RefusalCode::rank_taken;
    parts_.context->write_log(surprising ? LogLevel::warning : LogLevel::info, "still trying; ",
                              now);
  }
  warn_if_kept_waiting(rank);
}

// A wrong address would otherwise look like a hang. Once the world has formed, a loss is logged.
void Connector::warn_if_kept_waiting(int rank) {
  constexpr Duration patience = 10s;
  const auto found = dials_.find(rank);
  if (has_formed_ || found == dials_.end() || view_.dial_failure(rank).empty()) return;
  Dialling& dialling = found->second;
  const TimePoint now = Clock::now();
  if (dialling.warned || now - dialling.since < patience) return;
  dialling.warned = parts_.services.dial_warnings->allows(now);
  if (!dialling.warned) return;
  parts_.context->write_log(LogLevel::warning, "still waiting for rank ", rank, " after ",
                            now - dialling.since, "; ", view_.dial_failure(rank));
}

HelloReply Connector::evaluate_hello(const Hello& hello, const Endpoint& local) {
  if (stopped_ || !own_address_.listens_at(local)) {
    return Refusal{RefusalCode::unknown_world, "it has no such world open on that address"};
  }
  if (hello.to_incarnation != 0 && hello.to_incarnation != parts_.incarnation) {
    return Refusal{RefusalCode::not_yet, "another process has that address now"};
  }
  if (auto refusal = check_hello(settings_, parts_.context->communicator, hello))
    return refuse(hello, std::move(*refusal));

  reap(hello.rank);
  tick();
  if (hello.has_moved) return note_move(hello);
  if (directory_ && !directory_->may_claim(hello.rank, hello.incarnation)) {
    const PeerIdentity& holder = sessions_[static_cast<std::size_t>(hello.rank)]->identity();
    return Refusal{RefusalCode::rank_taken,
                   cat("rank_taken: pid ", holder.pid, " at ", holder.address, " holds rank ",
                       hello.rank, "; stop it, or choose another rank")};
  }
  if (!directory_ && !view_.expects(hello.rank, hello.incarnation)) {
    return Refusal{RefusalCode::not_yet, "it has not heard of this member from the host"};
  }
  return terms_for(settings_, parts_.context->communicator, parts_.incarnation);
}

HelloReply Connector::refuse(const Hello& hello, Refusal refusal) {
  const bool other_job = refusal.code == RefusalCode::other_job;
  if (refusal.code != RefusalCode::incompatible && !other_job) return refusal;
  last_refusal_ = cat("pid ", hello.pid, " was refused: ", printable(refusal.text));
  // Another job's members may go on dialling for as long as this world lasts.
  const Duration interval = other_job ? 10s : 1s;
  if (const TimePoint now = Clock::now(); now - refusal_logged_at_ > interval) {
    refusal_logged_at_ = now;
    parts_.context->write_log(LogLevel::warning, last_refusal_);
  }
  return refusal;
}

void Connector::admit(const Hello& hello, Connection connection) {
  connect(hello.rank, std::move(connection), hello.address);
}

void Connector::on_refused(const Hello& hello, const Refusal& refusal) {
  if (refusal.code != RefusalCode::evicted) return;
  view_.on_dial_failed(hello.rank, refusal, Clock::now(), actions_);
  tick();
}

void Connector::connect(int rank, Connection connection, const std::string& address) {
  dials_.erase(rank);
  const auto index = static_cast<std::size_t>(rank);
  const std::uint64_t incarnation = connection.incarnation;
  // Channels listen at the connection's local address.
  connection.local = own_address_.in_place_of(connection.local);
  const auto session = stopped_ ? nullptr : parts_.slots[index]->attach(std::move(connection));
  if (!session && !stopped_ && rank < settings_.options.rank) {
    on_dial_failed(rank, {RefusalCode::not_yet, "the session could not be started"});
    tick();
  }
  if (!session) return;
  reap(rank);
  sessions_[index] = session;
  parts_.services.places->release(holder(rank));
  if (rank > settings_.options.rank) --higher_ranks_missing_;
  if (rank == 0) {
    move_untold_ = false;
    move_dial_.reset();
  }
  admitted_ = admitted_ || rank == 0;
  last_refusal_.clear();
  view_.on_connected(rank, incarnation, Clock::now());
  if (directory_) directory_->admit({rank, incarnation, address}, announcements_);
  announce();
  watchdog_->watch(session);
  parts_.observer.lock()->on_joined(session);
  tick();
}

void Connector::on_roster(const Roster& roster) {
  view_.on_roster(roster, actions_);
  tick();
}

void Connector::reap(int rank) {
  std::shared_ptr<Session>& session = sessions_[static_cast<std::size_t>(rank)];
  if (!session || !session->ended()) return;
  const Error loss = std::exchange(session, nullptr)->loss();
  if (rank > settings_.options.rank) ++higher_ranks_missing_;
  // An accepted world's members come and go, so only one that was lost is expected back. Its world
  // may have begun to close already.
  if (!parts_.context->accepted) {
    if (!stopped_) parts_.services.places->keep(holder(rank));
  } else if (loss.code != Errc::peer_left && loss.code != Errc::closed) {
    parts_.services.places->keep_briefly(holder(rank), Clock::now());
  }
  view_.on_disconnected(rank, loss.code == Errc::peer_left, Clock::now());
  if (directory_) directory_->release(rank, announcements_);
  announce();
  parts_.observer.lock()->on_parted(loss);
}

void Connector::announce() {
  for (const Directory::Announcement& news : std::exchange(announcements_, {})) {
    const auto& session = sessions_[static_cast<std::size_t>(news.to_rank)];
    if (session && !stopped_) session->send_roster(news.roster);
  }
}

std::optional<Epoch> Connector::epoch() const {
  return directory_ ? directory_->epoch() : view_.epoch();
}

std::string Connector::obstacle(int rank) const {
  if (rank < settings_.options.rank) return view_.dial_failure(rank);
  return last_refusal_.empty() ? publishing_failure_ : last_refusal_;
}

}  // namespace manyworld::detail
