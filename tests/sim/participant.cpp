// One process's membership of one world.
#include "participant.hpp"

#include "core/access.hpp"
#include "link.hpp"
#include "message_checks.hpp"
#include "program.hpp"
#include "simulation.hpp"
#include "worlds/runtime/inbox.hpp"
#include "worlds/runtime/session.hpp"
#include "worlds/runtime/slot.hpp"

namespace manyworld::detail::sim {
namespace {

std::string_view refusal_name(RefusalCode code) {
  if (code == RefusalCode::rank_taken) return "rank_taken";
  return code == RefusalCode::evicted ? "evicted" : "not_yet";
}

WorldOptions options_for(const Process& process, const Participant::Setup& setup) {
  WorldOptions options{.name = world_name(setup.world),
                       .rank = process.rank(),
                       .size = plan().sizes[setup.world],
                       .address = "host",
                       .timeout = setup.timeout,
                       .inline_limit = plan().inline_limit};
  options.inbox = Access::handle<Inbox>(process.inbox);
  if (plan().world_allocator) options.allocator = slow_allocator;
  options.window = plan().window;
  options.max_pending_sends = plan().max_pending.value_or(options.max_pending_sends);
  options.max_pending_receives = plan().max_pending.value_or(options.max_pending_receives);
  options.prefetch_limit = plan().prefetch_limit;
  options.transfer_timeout = plan().transfer_timeout;
  if (setup.limits_tensors) options.max_tensors = Layout::max_tensors - 1;
  return options;
}

}  // namespace

Participant& SessionRecord::peer() const noexcept { return *socket->far->owner; }
SessionRecord* SessionRecord::other_end() const noexcept { return socket->far->session; }

Participant::Participant(Process& process, const Setup& setup)
    : process_(process),
      setup_(setup),
      size_(plan().sizes[setup.world]),
      view_(rank(), size_, "0"),
      collectives_(*this) {}

void Participant::start() {
  log("starts on machine ", process_.machine(), ", port ", port(), ", with a timeout of ",
      timeout());
  const WorldOptions options = options_for(process_, setup_);
  Settings settings = check_options(options);
  settings.max_window_extension = plan().prefetch_limit;
  const SessionServices services{.activity = nullptr,
                                 .log = process_.log,
                                 .loop = process_.loop,
                                 .budget = process_.budget,
                                 .spares = process_.spares,
                                 .callback_threads = nullptr};
  context_ = std::make_shared<Context>(std::move(settings), Communicator(options), services);
  context_->owner = weak_from_this();
  for (int other = 0; other < size_; ++other) {
    if (other != rank()) with(other).slot = Slot::make(context_, other);
  }
  watchdog_ = Watchdog::make(*process_.loop);
  tick_timer_.emplace(*process_.loop, [this] { tick(); });
  if (rank() == 0) directory_.emplace(size_, incarnation());
  tick();
}

void Participant::release() {
  for (RankRecord& other : ranks_) {
    for (SessionRecord* each = other.latest; each != nullptr; each = each->previous) {
      each->session.reset();
      each->handle = {};
    }
    other.slot.reset();
  }
  watchdog_.reset();
  released_context_ = std::exchange(context_, nullptr);
}

MembershipChecks& Participant::checks() const { return simulation().membership_checks[world()]; }

SessionRecord* Participant::live_session(int rank) {
  SessionRecord* latest = with(rank).latest;
  return latest != nullptr && latest->live() ? latest : nullptr;
}

std::optional<Epoch> Participant::epoch() const {
  return directory_ ? directory_->epoch() : view_.epoch();
}

void Participant::evict(SessionRecord& session) {
  checks().on_eviction(session.peer());
  session.ended_on_purpose = true;
  session.session->evict("a test");
}

void Participant::on_session_ended(const std::shared_ptr<Session>& session) {
  if (closed()) return;
  reap(session->rank());
  tick();
  review_closing();
}

void Participant::on_roster(const Roster& roster) {
  if (!listening()) return;
  checks().on_roster(*this, roster);
  view_.on_roster(roster, actions_);
  tick();
  if (listening()) checks().after_roster(*this);
}

void Participant::on_eviction(std::uint64_t evicted) {
  evictions_.push_back(evicted);
  for (int other = 0; other < size_; ++other) {
    SessionRecord* session = live_session(other);
    if (session != nullptr && session->peer().incarnation() == evicted) cut_off(*session);
  }
}

void Participant::tick() {
  while (listening()) {
    view_.tick(now(), actions_);
    if (actions_.empty()) return tick_timer_->arm(view_.next_tick());
    for (const MembershipView::Action& action : std::exchange(actions_, {})) {
      if (listening()) act(action);
    }
  }
}

void Participant::act(const MembershipView::Action& action) {
  switch (action.kind) {
    case MembershipView::Action::Kind::dial:
      return dial(action);
    case MembershipView::Action::Kind::formed:
      log("the world has formed");
      return checks().on_formed(*this);
    case MembershipView::Action::Kind::close:
      return close_with(action.code);
    case MembershipView::Action::Kind::end_session:
      if (SessionRecord* session = live_session(action.rank)) {
        checks().on_fenced(*session);
        cut_off(*session);
      }
      return reap(action.rank);
  }
}

void Participant::connect(int rank, Socket& socket) {
  dials_[rank] = nullptr;
  const Participant& peer = *socket.far->owner;
  checks().on_connecting(*this, peer);
  if (SessionRecord* old = live_session(rank)) {
    count(Counter::superseded);
    old->ended_on_purpose = true;
  }
  RankRecord& other = with(rank);
  SessionRecord& record = simulation().sessions.emplace_back(SessionRecord{this, &socket});
  record.previous = std::exchange(other.latest, &record);
  record.heard_earliest = record.heard_latest = process_.time();
  socket.session = &record;
  log("has a session with ", peer.who());

  Connection connection;
  connection.link = std::make_unique<SimulatedLink>(socket);
  connection.incarnation = peer.incarnation();
  connection.timeout = peer.timeout();
  connection.is_direct = !plan().distant;
  record.session = other.slot->attach(std::move(connection));
  record.handle = Access::handle<Peer>(record.session);
  on_session_started(record);

  reap(rank);
  if (closed()) return;
  unreaped_[rank] = &record;
  view_.on_connected(rank, peer.incarnation(), now());
  if (directory_) {
    directory_->admit({rank, peer.incarnation(), std::to_string(peer.port())}, announcements_);
  }
  announce();
  watchdog_->watch(record.session);
  if (!closing()) collectives_.on_joined(record);
  tick();
  review_closing();
}

void Participant::reap(int rank) {
  SessionRecord* record = unreaped_[rank];
  if (record == nullptr || record->live()) return;
  unreaped_[rank] = nullptr;
  const Errc loss = record->session->loss().code;
  view_.on_disconnected(rank, loss == Errc::peer_left, now());
  checks().on_parted(*this);
  if (directory_) directory_->release(rank, announcements_);
  announce();
  if (loss == Errc::evicted) return close_with(loss);
  if (!closing()) collectives_.on_parted(*record, loss == Errc::peer_left);
}

void Participant::announce() {
  if (!directory_ || !listening()) return announcements_.clear();
  MembershipChecks::Holders holders{incarnation()};
  for (int other = 1; other < size_; ++other) {
    if (unreaped_[other] != nullptr) holders[other] = unreaped_[other]->peer().incarnation();
  }
  checks().on_directory(*this, holders);
  for (const Directory::Announcement& news : std::exchange(announcements_, {})) {
    if (SessionRecord* to = unreaped_[news.to_rank]) to->session->send_roster(news.roster);
  }
}

// The two sides of hello, welcome, confirm and admit.

void Participant::on_handshake_packets(Socket& socket) {
  // The real control thread runs what was posted before it turns to a socket.
  process_.run_posted();
  while (socket.session == nullptr) {
    const std::optional<Packet> packet = simulation().network.receive(socket);
    if (!packet) return;
    if (socket.dialled < 0) {
      on_question(socket, *packet);
    } else {
      on_answer(socket, *packet);
    }
  }
}

void Participant::dial(const MembershipView::Action& action) {
  Network& network = simulation().network;
  if (Socket* old = dials_[action.rank]) network.close(*old);
  Socket& socket =
      network.connect(*this, simulation().listener_on(world(), std::stoi(action.text)));
  socket.dialled = action.rank;
  dials_[action.rank] = &socket;
  log("dials rank ", action.rank, " on port ", action.text);
  send_packet(socket, Packet::Kind::hello, action.incarnation);
}

void Participant::send_packet(Socket& socket, Packet::Kind kind, std::uint64_t value) {
  simulation().network.send(socket, {kind, value});
  if (socket.dialled < 0 || socket.far == nullptr) return;
  socket.deadline = now() + timeout();
  scheduler().at(socket.deadline, &process_, [this, &socket] {
    if (socket.closed || socket.session != nullptr || now() < socket.deadline) return;
    count(Counter::dial_timeout);
    fail_dial(socket, RefusalCode::not_yet, "timed out");
  });
}

void Participant::on_answer(Socket& socket, const Packet& packet) {
  using Kind = Packet::Kind;
  if (packet.kind == Kind::eof) return fail_dial(socket, RefusalCode::not_yet, "it hung up");
  if (packet.kind == Kind::refusal) {
    const auto code = static_cast<RefusalCode>(packet.value);
    return fail_dial(socket, code, refusal_name(code));
  }
  if (packet.kind == Kind::admit) return connect(socket.dialled, socket);
  if (!has_evicted(*socket.far->owner)) return send_packet(socket, Kind::confirm);
  send_packet(socket, Kind::refusal, static_cast<std::uint64_t>(RefusalCode::evicted));
  fail_dial(socket, RefusalCode::not_yet, "it has been evicted");
}

void Participant::fail_dial(Socket& socket, RefusalCode code, std::string_view why) {
  log("its dial to rank ", socket.dialled, " fails: ", why);
  simulation().network.close(socket);
  dials_[socket.dialled] = nullptr;
  view_.on_dial_failed(socket.dialled, {code}, now(), actions_);
  tick();
}

void Participant::on_question(Socket& socket, const Packet& packet) {
  using Kind = Packet::Kind;
  Network& network = simulation().network;
  const Participant& dialer = *socket.far->owner;
  if (packet.kind == Kind::refusal) {
    view_.on_dial_failed(dialer.rank(), {RefusalCode::evicted}, now(), actions_);
    tick();
  }
  if (packet.kind == Kind::refusal || packet.kind == Kind::eof) return network.close(socket);

  if (const std::optional<RefusalCode> refusal = review(dialer, packet.value)) {
    send_packet(socket, Kind::refusal, static_cast<std::uint64_t>(*refusal));
    return network.close(socket);
  }
  send_packet(socket, packet.kind == Kind::hello ? Kind::welcome : Kind::admit);
  if (packet.kind == Kind::confirm) connect(dialer.rank(), socket);
}

std::optional<RefusalCode> Participant::review(const Participant& dialer, std::uint64_t expected) {
  if (has_evicted(dialer)) return RefusalCode::evicted;
  if (expected != 0 && expected != incarnation()) return RefusalCode::not_yet;
  reap(dialer.rank());
  tick();
  if (!listening()) return RefusalCode::not_yet;
  if (directory_ && !directory_->may_claim(dialer.rank(), dialer.incarnation())) {
    checks().on_rank_taken(*this, dialer);
    return RefusalCode::rank_taken;
  }
  if (!directory_ && !view_.expects(dialer.rank(), dialer.incarnation())) {
    return RefusalCode::not_yet;
  }
  return {};
}

bool Participant::has_evicted(const Participant& other) const {
  return std::ranges::find(evictions_, other.incarnation()) != evictions_.end();
}

// Leaving and closing.

void Participant::leave(std::optional<Duration> timeout) {
  if (closing()) return;
  log("leaves", timeout ? ", with a timeout" : "");
  if (timeout) leave_deadline_ = now() + *timeout;
  if (!timeout) progress_sampled_at_ = now();
  begin_closing(Errc::closed, Errc::peer_left);
  leave_timer_.emplace(*process_.loop, [this] { review_closing(); });
  leave_timer_->arm(now());
}

void Participant::close_with(Errc code) {
  if (!closing()) {
    log("closes with ", code);
    checks().on_closing(*this, code);
    begin_closing(code, Errc::peer_lost);
    process_.inbox->report_closing(context_->error(code, -1, "the world has closed"));
  }
  abort();
}

void Participant::abort() {
  if (closed()) return;
  if (!closing()) begin_closing(Errc::closed, Errc::peer_lost);
  stop_listening();
  for_each_slot([](Slot& slot) { slot.abort(false, "the world has closed"); });
  finish_closing();
}

void Participant::begin_closing(Errc code, Errc told_to_collectives) {
  collectives_.close(told_to_collectives);
  phase_ = Phase::flushing;
  const Error error = context_->error(code, -1, "the world is closed");
  for_each_slot([&](Slot& slot) { slot.begin_leaving(error); });
}

void Participant::stop_listening() {
  if (!listening()) return;
  phase_ = Phase::parting;
  tick_timer_.reset();
  for (Socket& socket : simulation().network.sockets()) {
    if (socket.owner == this && socket.session == nullptr) simulation().network.close(socket);
  }
}

bool Participant::any_slot(bool (Slot::*test)()) {
  return std::ranges::any_of(
      ranks_, [&](const RankRecord& other) { return other.slot && ((*other.slot).*test)(); });
}

void Participant::review_closing() {
  if (!leave_timer_) return;
  if (progress_sampled_at_ != never) {
    const Duration interval = plan().transfer_timeout / 8;
    if (now() >= progress_sampled_at_ + interval) {
      const Duration elapsed =
          std::min(now() - std::exchange(progress_sampled_at_, now()), 2 * interval);
      for_each_slot([&](Slot& slot) { slot.abort_if_stalled(elapsed); });
    }
    leave_timer_->arm(progress_sampled_at_ + interval);
  }
  if (listening() && !any_slot(&Slot::owes_first_session)) {
    stop_listening();
    for_each_slot([](Slot& slot) { slot.say_goodbye(); });
  }
  if (now() >= leave_deadline_) {
    stop_listening();
    for_each_slot([](Slot& slot) { slot.abort(true, "the time for leaving was up"); });
  }
  if (!listening() && !any_slot(&Slot::has_session)) {
    check_progress(process_);
    check_finished_leave(*this);
    return finish_closing();
  }
  leave_timer_->arm(leave_deadline_);
}

void Participant::finish_closing() {
  log("has closed");
  phase_ = Phase::closed;
  leave_timer_.reset();
  unreaped_ = {};
  for_each_slot([](Slot& slot) { slot.close(); });
}

}  // namespace manyworld::detail::sim
