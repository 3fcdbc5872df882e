// A simulated process: its life, its MembershipView and Directory, its watchdog and its handshakes.
#include "node.hpp"

#include "scene.hpp"

namespace manyworld::detail::sim {

namespace {

using End = Session::End;
using Kind = Packet::Kind;

std::string_view refusal_name(RefusalCode code) {
  if (code == RefusalCode::rank_taken) return "rank_taken";
  return code == RefusalCode::evicted ? "evicted" : "not_yet";
}

}  // namespace

Node::Node(Scene& scene, const Birth& birth)
    : scene_(scene), stage_(scene.stage), birth_(birth), member_(birth.rank, scene.plan.size, "0") {
  if (rank() == 0) directory_.emplace(scene.plan.size, incarnation());
  slots_.reserve(max_ranks);
  for (int other = 0; other < scene.plan.size; ++other) slots_.emplace_back(*this, other);
  log("starts on machine ", machine(), ", port ", port(), ", with a timeout of ", timeout());
  tick();
}

void Node::exit(Exit how) {
  if (how == Exit::leave) collectives_.give_up(Errc::peer_left);
  if (how == Exit::closed) collectives_.give_up(Errc::peer_lost);
  ended = true;
  for (Socket& socket : scene_.network.sockets()) {
    if (socket.owner != this || socket.closed) continue;
    if (how == Exit::power_cut && socket.far != nullptr) socket.far->dead = true;
    if (how == Exit::leave && socket.session != nullptr) {
      socket.session->send({Kind::goodbye});
    }
    if (how == Exit::crash_with_reset && socket.far != nullptr) scene_.network.reset(*socket.far);
    scene_.network.close(socket);
  }
  for (Slot& each : slots_) each.latest().end(End::closing);
}

void Node::close(Errc code) {
  log("closes with ", code == Errc::replaced ? "replaced" : "evicted");
  scene_.referee.on_closing(*this, code);
  exit(Exit::closed);
}

void Node::pause() {
  paused = true;
  paused_at_ = stage_.now();
  ++pauses_;
}

void Node::wake() {
  if (!paused || ended) return;
  log("wakes");
  woke_at_ = stage_.now();
  time_paused_ += woke_at_ - paused_at_;
  stage_.wake(*this);
}

Session::Mark Node::mark() const {
  return {stage_.now(), stage_.now().time_since_epoch() - time_paused_, pauses_};
}

void Node::evict(int rank) {
  Session& session = *slot(rank).live();
  evictions_.push_back(session.peer().incarnation());
  scene_.referee.on_eviction(session.peer());
  session.send({Kind::evicted});
  session.end(End::evicting);
  run_posted();
}

std::optional<Epoch> Node::epoch() const {
  return directory_ ? directory_->epoch() : member_.epoch();
}

void Node::on_readable(Socket& socket) {
  while (socket.session == nullptr) {
    const std::optional<Packet> note = scene_.network.receive(socket);
    if (!note) break;
    if (socket.dialled < 0) {
      on_question(socket, *note);
    } else {
      on_answer(socket, *note);
    }
  }
  if (Session* session = socket.session) {
    session->read();
    slot(session->rank()).settle();
  }
  run_posted();
}

void Node::run_posted() {
  // The jobs post more.
  for (std::size_t next = 0; next < posted_.size() && !ended;) {
    const Posted job = posted_[next++];
    if (job.ended_rank >= 0) {
      reap(job.ended_rank);
      tick();
      continue;
    }
    ByteReader reader(job.roster);
    const std::optional<Roster> roster = decode_roster(reader, scene_.plan.size);
    if (!roster) violate(Promise::survivors_carry_on, {"a roster cannot be decoded"});
    scene_.referee.on_roster(*this, *roster);
    member_.on_roster(*roster, actions_);
    tick();
    if (!ended) scene_.referee.after_roster(*this);
  }
  posted_.clear();
  if (!ended) collectives_.advance();
}

void Node::tick() {
  while (!ended) {
    member_.tick(stage_.now(), actions_);
    if (actions_.empty()) break;
    for (const MembershipView::Action& action : std::exchange(actions_, {})) {
      if (!ended) act(action);
    }
  }
  if (const TimePoint due = member_.next_tick(); due < tick_due_) {
    tick_due_ = due;
    stage_.at(due, this, [this, due] {
      if (due != tick_due_) return;
      tick_due_ = never;
      tick();
      run_posted();
    });
  }
}

void Node::act(const MembershipView::Action& action) {
  switch (action.kind) {
    case MembershipView::Action::Kind::dial:
      return dial(action);
    case MembershipView::Action::Kind::formed:
      log("the world has formed");
      return scene_.referee.on_formed(*this);
    case MembershipView::Action::Kind::close:
      return close(action.code);
    case MembershipView::Action::Kind::end_session:
      if (Session* session = sessions_[action.rank]) session->end(End::fenced);
      return reap(action.rank);
  }
}

void Node::connect(int rank, Socket& socket) {
  dials_[rank] = nullptr;
  const Node& peer = *socket.far->owner;
  scene_.referee.on_connecting(*this, peer);
  Session& session = slot(rank).attach(socket);
  reap(rank);
  if (ended) return;
  sessions_[rank] = &session;
  member_.on_connected(rank, peer.incarnation(), stage_.now());
  if (directory_) {
    directory_->admit({rank, peer.incarnation(), std::to_string(peer.port())}, announcements_);
  }
  announce();
  watch(session.inspect({}));
  collectives_.on_joined(session);
  tick();
}

void Node::reap(int rank) {
  const Session* session = sessions_[rank];
  if (session == nullptr || !session->ending()) return;
  sessions_[rank] = nullptr;
  member_.on_disconnected(rank, session->ending() == End::goodbye, stage_.now());
  scene_.referee.on_parted(*this);
  if (directory_) directory_->release(rank, announcements_);
  announce();
  if (session->ending() == End::evicted) return close(Errc::evicted);
  collectives_.on_parted(*session);
}

void Node::announce() {
  if (!directory_) return;
  std::array<std::uint64_t, max_ranks> holders{incarnation()};
  for (const Session* session : sessions_) {
    if (session != nullptr) holders[session->rank()] = session->peer().incarnation();
  }
  scene_.referee.on_directory(*this, holders);
  for (const Directory::Announcement& news : announcements_) {
    Session* session = sessions_[news.to_rank];
    if (session == nullptr) continue;
    encode_roster(scene_.writer, news.roster);
    session->send({.kind = Kind::roster, .bytes = scene_.take_written()});
  }
  announcements_.clear();
}

void Node::watch(TimePoint due) {
  if (due >= watchdog_due_) return;
  watchdog_due_ = due;
  stage_.at(due, this, [this, due] {
    if (due == watchdog_due_) on_watchdog();
  });
}

void Node::on_watchdog() {
  const Duration late = stage_.now() - std::exchange(watchdog_due_, never);
  stage_.count(Seen::late_watchdog, late >= timeout());
  TimePoint soonest = never;
  for (Slot& each : slots_) {
    if (Session* session = each.live()) soonest = std::min(soonest, session->inspect(late));
  }
  watch(soonest);
  run_posted();
}

// The two sides of hello, welcome, confirm and admit.

void Node::dial(const MembershipView::Action& action) {
  if (Socket* old = dials_[action.rank]) scene_.network.close(*old);
  Socket& socket = scene_.network.connect(*this, scene_.listener_on(std::stoi(action.text)));
  socket.dialled = action.rank;
  dials_[action.rank] = &socket;
  log("dials rank ", action.rank, " on port ", std::string_view(action.text));
  send_note(socket, Kind::hello, action.incarnation);
}

void Node::send_note(Socket& socket, Kind kind, std::uint64_t value) {
  scene_.network.send(socket, {kind, value});
  if (socket.dialled < 0 || socket.far == nullptr) return;
  socket.deadline = stage_.now() + timeout();
  stage_.at(socket.deadline, this, [this, &socket] {
    if (socket.closed || socket.session != nullptr || stage_.now() < socket.deadline) return;
    stage_.count(Seen::dial_timeout);
    fail_dial(socket, RefusalCode::not_yet, "timed out");
    run_posted();
  });
}

void Node::on_answer(Socket& socket, const Packet& note) {
  if (note.kind == Kind::eof) return fail_dial(socket, RefusalCode::not_yet, "it hung up");
  if (note.kind == Kind::refusal) {
    const auto code = static_cast<RefusalCode>(note.value);
    return fail_dial(socket, code, refusal_name(code));
  }
  if (note.kind == Kind::admit) return connect(socket.dialled, socket);
  if (!has_evicted(*socket.far->owner)) return send_note(socket, Kind::confirm);
  send_note(socket, Kind::refusal, static_cast<std::uint64_t>(RefusalCode::evicted));
  fail_dial(socket, RefusalCode::not_yet, "it has been evicted");
}

void Node::fail_dial(Socket& socket, RefusalCode code, std::string_view why) {
  log("its dial to rank ", socket.dialled, " fails: ", why);
  scene_.network.close(socket);
  dials_[socket.dialled] = nullptr;
  member_.on_dial_failed(socket.dialled, {code}, stage_.now(), actions_);
  tick();
}

void Node::on_question(Socket& socket, const Packet& note) {
  const Node& dialer = *socket.far->owner;
  if (note.kind == Kind::refusal) {
    member_.on_dial_failed(dialer.rank(), {RefusalCode::evicted}, stage_.now(), actions_);
    tick();
  }
  if (note.kind == Kind::refusal || note.kind == Kind::eof) return scene_.network.close(socket);

  if (const std::optional<RefusalCode> refusal = review(dialer, note.value)) {
    send_note(socket, Kind::refusal, static_cast<std::uint64_t>(*refusal));
    return scene_.network.close(socket);
  }
  send_note(socket, note.kind == Kind::hello ? Kind::welcome : Kind::admit);
  if (note.kind == Kind::confirm) connect(dialer.rank(), socket);
}

std::optional<RefusalCode> Node::review(const Node& dialer, std::uint64_t expected) {
  if (has_evicted(dialer)) return RefusalCode::evicted;
  if (expected != 0 && expected != incarnation()) return RefusalCode::not_yet;
  reap(dialer.rank());
  tick();
  if (ended) return RefusalCode::not_yet;
  if (directory_ && !directory_->may_claim(dialer.rank(), dialer.incarnation())) {
    scene_.referee.on_rank_taken(*this, dialer);
    return RefusalCode::rank_taken;
  }
  if (!directory_ && !member_.expects(dialer.rank(), dialer.incarnation())) {
    return RefusalCode::not_yet;
  }
  return {};
}

bool Node::has_evicted(const Node& other) const {
  return std::ranges::find(evictions_, other.incarnation()) != evictions_.end();
}

}  // namespace manyworld::detail::sim
