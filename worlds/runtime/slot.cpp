// Slot: one other rank of a world, across all its sessions.
#include "worlds/runtime/slot.hpp"

#include <algorithm>

#include "worlds/runtime/inbox.hpp"

namespace manyworld::detail {

/// The Work of a withheld send. It has failed with the loss, and tells the slot what the program
/// does with that.
class Slot::WithheldOp final : public PlainOperation<void> {
 public:
  WithheldOp(std::shared_ptr<Slot> slot, std::shared_ptr<Session> lost, WithheldSends::Id id)
      : PlainOperation(slot->context_->callbacks),
        slot_(std::move(slot)),
        lost_(std::move(lost)),
        id_(id) {
    fail(lost_->loss());
  }

  bool claim() noexcept override {
    if (!PlainOperation::claim()) return false;
    if (inherited()) return true;
    lost_->with_lock([&] {
      slot_->withheld_.forget(id_);
      ++lost_->notice.reports;
    });
    return true;
  }

  void cancel() noexcept override {
    if (inherited()) return;
    lost_->with_lock([&] {
      cancelled_ = true;
      slot_->withheld_.forget(id_);
    });
  }

 private:
  void abandon(bool /*detached*/) override {
    lost_->with_lock([&] {
      if (cancelled_ || slot_->withheld_.mark_dropped(id_, Clock::now())) return;
      slot_->count_lost_send(*failure());
    });
  }

  const std::shared_ptr<Slot> slot_;
  const std::shared_ptr<Session> lost_;
  const WithheldSends::Id id_;
  bool cancelled_ = false;
};

std::shared_ptr<Slot> Slot::make(std::shared_ptr<Context> context, int rank) {
  auto slot = std::make_shared<Slot>(std::move(context), rank);
  slot->current_ = Session::make(slot, ++slot->sessions_made_);
  return slot;
}

std::shared_ptr<Session> Slot::target(const Receive* receive) {
  if (closing_) return nullptr;
  for (const std::shared_ptr<Session>& session : ended_) {
    if (!reachable(*session)) continue;
    if (receive != nullptr && session->inbound().has_queued(receive->tag)) {
      reached_ = session->ordinal();
      return session;
    }
    if (!session->notice.reported()) return session;
  }
  if (!current_) return last_;
  reached_ = current_->ordinal();
  return current_;
}

std::shared_ptr<Session> Slot::unreported_loss() const {
  const auto found = std::ranges::find_if(ended_, [&](const std::shared_ptr<Session>& session) {
    return reachable(*session) && !session->notice.reported();
  });
  return found != ended_.end() ? *found : nullptr;
}

Error Slot::closing_error() const {
  Error error = *closing_;
  if (error.rank < 0) error.rank = rank_;
  return error;
}

Work<void> Slot::post(std::unique_ptr<SendOp> op) {
  if (op->strided) {
    const auto session = live_session();
    op->pack(*context_, rank_, session ? session->peer_limits() : wire_limits);
  }
  Work<void> work;
  Lock lock(mutex_);
  if (!ended_.empty() && !op->refusal) {
    // It ends at once, and so must not read the caller's tensors afterwards.
    if (current_ && unreported_loss()) {
      lock.unlocked([&] { op->keep_copies(*context_, rank_); });
      const std::shared_ptr<Session> lost = unreported_loss();
      if (current_ && lost && !op->refusal) return withhold(*op.release(), lost);
    }
    release_withheld();
  }
  op->session = op->refusal && current_ ? current_ : target(nullptr);
  if (!op->session) return refused_work(*context_, closing_error());
  SendOp& posted = *op;
  work = Work<void>(op.release());
  posted.session->post(posted, lock);
  return work;
}

Work<void> Slot::withhold(SendOp& op, std::shared_ptr<Session> lost) {
  withheld_for_ = lost->ordinal();
  withheld_.make_room(context_->settings.options.max_pending_sends);
  const WithheldSends::Id id = withheld_.add(op);
  op.drop_reference();
  return Work<void>(new WithheldOp(shared_from_this(), std::move(lost), id));
}

void Slot::release_withheld(bool last_call) {
  if (withheld_.empty()) return;
  const std::shared_ptr<Session> lost = unreported_loss();
  // Other sends can reach the replacement from now on, and these must not come after them.
  last_call = last_call || !lost || lost->ordinal() != withheld_for_;
  const TimePoint now = Clock::now();
  for (Ref<SendOp> op; (op = withheld_.take_next(last_call, now)).get() != nullptr;) {
    op->session = current_ ? current_ : last_;
    op->session->adopt_dropped(*op);
  }
  wake_at(withheld_.due());
}

void Slot::on_send_failed(const SendOp& op, const Error& error) {
  if (error.code == Errc::cancelled) return;
  if (!closing_) return op.abandoned ? count_lost_send(error) : void();
  tally_.sends_lost += op.abandoned ? 1 : 0;
  if (error.code == Errc::timeout && !op.abandoned) return;
  ++cut_off_.sends;
  if (cut_off_.why.empty()) cut_off_.why = error.cause;
}

void Slot::on_rest_cut_off(std::string_view what, const Error& loss) {
  cut_off_.rest = what;
  if (cut_off_.why.empty()) cut_off_.why = loss.cause;
}

void Slot::count_lost_send(const Error& error) {
  ++tally_.sends_lost;
  // A world that is closing may have no control thread left for the timer.
  if (closing_) return context_->unread_refusal_warning->write(error);
  lost_sends_.add(error);
  wake_at(lost_sends_.due());
}

void Slot::log_lost_sends() {
  if (const std::optional<std::string> line = lost_sends_.take_line(rank_, Clock::now())) {
    context_->write_log(LogLevel::warning, *line);
  }
}

void Slot::wake_at(TimePoint due) {
  if (due == never || closing_) return;
  if (!timer_) timer_.emplace(*context_->loop, weakly(weak_from_this(), &Slot::on_timer));
  timer_->arm(due);
}

void Slot::on_timer() {
  Lock lock(mutex_);
  if (Clock::now() >= lost_sends_.due()) log_lost_sends();
  wake_at(lost_sends_.due());
  settle(lock);
}

Work<Message> Slot::receive(std::unique_ptr<RecvOp> op) {
  if (op->refusal) return failed_work<Message>(std::move(*op->refusal), context_->callbacks);
  Work<Message> work;
  Lock lock(mutex_);
  if (undisturbed() && current_->wait_at_once(*op)) {
    reached_ = current_->ordinal();
    op->session = current_;
    return Work<Message>(op.release());
  }
  op->session = target(op.get());
  if (!op->session) return failed_work<Message>(closing_error(), context_->callbacks);
  RecvOp& posted = *op;
  work = Work<Message>(op.release());
  posted.session->post(posted, lock);
  return work;
}

std::size_t Slot::discard(Tag tag) {
  Lock lock(mutex_);
  std::size_t count = current_ ? current_->inbound().discard(tag) : 0;
  for (const std::shared_ptr<Session>& session : ended_) {
    if (reachable(*session)) count += session->inbound().discard(tag);
  }
  settle(lock);
  return count;
}

std::shared_ptr<Session> Slot::live_session() {
  const Lock lock(mutex_);
  return current_ && current_->live() ? current_ : nullptr;
}

Result<std::shared_ptr<Session>> Slot::latest_session() {
  const Lock lock(mutex_);
  if (closing_) return *closing_;
  if (current_ && current_->live()) return current_;
  if (last_ && last_->identity().incarnation != 0) return last_;
  return context_->error(Errc::invalid_argument, rank_, "rank ", rank_, " has not joined");
}

PeerStatus Slot::status() {
  const Lock lock(mutex_);
  PeerStatus status{.rank = rank_, .connected = current_ && current_->live()};
  if (!status.connected) status.reason = last_loss_;
  status.incarnation = identity_.incarnation;
  status.pid = identity_.pid;
  status.address = identity_.address;
  status.link = identity_.routes.link;
  status.route = identity_.routes.host;
  status.gpu_route = identity_.routes.gpu.route;
  status.gpu_route_reason = identity_.routes.gpu.reason;
  status.channels_connected = status.connected && current_->channels().connected();
  status.route_reason = identity_.route_reason;

  const auto count = [&](Session& session) {
    status.pending_sends += session.outbound().unfinished();
    status.pending_receives += session.inbound().pending();
    if (!reachable(session)) return;
    const Backlog backlog = session.inbound().backlog();
    status.queued_messages += session.inbound().queued();
    status.queued_bytes += backlog.cost + backlog.prefetched;
  };
  for (const std::shared_ptr<Session>& session : ended_) count(*session);
  if (current_) count(*current_);

  status.counters = {tally_.messages_sent, tally_.messages_received, tally_.sessions,
                     tally_.losses};
  status.counters.sends_refused = tally_.sends_refused;
  status.counters.sends_lost = tally_.sends_lost;
  status.latencies = tally_.latencies;
  status.death_watched = current_ && current_->death_watched();
  for (std::size_t route = 0; route < tally_.bytes.size(); ++route) {
    const RouteBytes& bytes = tally_.bytes[route];
    if (bytes.sent + bytes.received != 0) status.counters.bytes[static_cast<Route>(route)] = bytes;
  }
  return status;
}

std::shared_ptr<Session> Slot::attach(Connection connection) {
  Lock lock(mutex_);
  if (goodbye_due_) return nullptr;
  if (const auto old = current_; old && old->live()) old->lose("it has connected anew");
  if (!current_) {
    current_ = Session::make(shared_from_this(), ++sessions_made_);
    if (closing_) current_->begin_leaving(*closing_);
  }
  auto session = current_;
  session->attach(std::move(connection));
  identity_ = session->identity();
  ++tally_.sessions;
  found_spent_ = false;
  log_lost_sends();
  lost_sends_ = {};
  if (lost_at_ != never) record_since(std::exchange(lost_at_, never), tally_.latencies.recovery);
  settle(lock);
  return session;
}

void Slot::on_session_ended(const std::shared_ptr<Session>& session) {
  const Error loss = session->loss();
  if (loss.peer && loss.code != Errc::peer_left && loss.code != Errc::closed) {
    ++tally_.losses;
    lost_at_ = Clock::now();
  }
  last_loss_ = loss.cause;
  current_.reset();
  last_ = session;
  // The world closes for this, and that is what the inbox reports.
  session->notice.inbox_told = loss.code == Errc::evicted;
  if (!closing_) ended_.push_back(session);
  merge_losses();
  context_->tell_owner([session](SessionOwner& owner) { owner.on_session_ended(session); });
}

void Slot::merge_losses() {
  for (std::size_t i = 1; i < ended_.size(); ++i) {
    if (!has_leftovers(*ended_[i])) ended_[i - 1]->notice.merged = true;
  }
}

void Slot::revive(const std::shared_ptr<Session>& session) {
  if (!session->ended() || closing_) return;
  const auto place = std::ranges::lower_bound(ended_, session->ordinal(), {}, &Session::ordinal);
  if (place == ended_.end() || *place != session) ended_.insert(place, session);
}

bool Slot::has_leftovers(Session& session) const {
  return reachable(session) && session.inbound().queued() != 0;
}

bool Slot::has_news(Session& session) const {
  if (has_leftovers(session) || session.inbound().pending() != 0) return true;
  if (session.notice.owed_to_inbox() && session.inbox_active()) return true;
  return reachable(session) && !session.notice.reported();
}

void Slot::settle_sessions(Lock& lock) {
  Backlog leftovers;
  if (!ended_.empty()) {
    release_withheld();
    // A report can be taken back by dropping it, so a loss is kept until the rank has been reached.
    std::erase_if(ended_, [&](const std::shared_ptr<Session>& session) {
      return !has_news(*session) && (!reachable(*session) || session->notice.merged);
    });
    bool news = false;
    for (const std::shared_ptr<Session>& session : ended_) {
      news = news || has_news(*session);
      if (!reachable(*session)) continue;
      leftovers.cost += session->inbound().backlog().cost;
      leftovers.prefetched += session->inbound().backlog().prefetched;
    }
    if (context_->accepted && !current_ && !news && !closing_) {
      context_->tell_owner([](SessionOwner& owner) { owner.review_closing(); });
    }
  }
  if (!current_) return;
  if (closing_ && !current_->live()) {
    context_->tell_owner([](SessionOwner& owner) { owner.review_closing(); });
  }
  const std::shared_ptr<Session> session = current_;
  session->flush(lock, leftovers);
  if (session->ended()) serve_inbox();
}

void Slot::take_turn(std::size_t limit) {
  Lock lock(mutex_);
  enlisted_ = false;
  offer_to_inbox(limit);
  settle(lock);
}

void Slot::offer_to_inbox(std::size_t limit) {
  if (closing_) return;
  InboxImpl& inbox = *context_->settings.inbox;
  // An inbox that has never been asked visits every slot on its list when it first is.
  if (!inbox.active() && (enlisted_ = inbox.enlist_while_inactive(shared_from_this()))) return;

  while (!enlisted_) {
    const auto old = std::ranges::find_if(ended_, [&](const std::shared_ptr<Session>& session) {
      return has_leftovers(*session) || session->notice.owed_to_inbox();
    });
    const std::shared_ptr<Session>& source = old != ended_.end() ? *old : current_;
    if (!source) return;
    const bool loss = source->ended() && !has_leftovers(*source);
    if (!loss && !source->inbound().has_message_for_inbox()) return;

    enlisted_ = !inbox.deliver(*this, limit != 0, [&](InboxOp& op) {
      op.session = source;
      if (!loss) {
        source->inbound().take_for_inbox(op.value, op.provenance);
        return op.succeed();
      }
      source->notice.inbox_told = true;
      ++source->notice.reports;
      op.fail(source->loss());
    });
    if (limit != 0) --limit;
  }
}

void Slot::begin_leaving(const Error& error) {
  Lock lock(mutex_);
  release_withheld(true);
  log_lost_sends();
  timer_.reset();
  closing_ = error;
  ended_.clear();
  context_->settings.inbox->delist(*this);
  if (const auto session = current_) session->begin_leaving(error);
  settle(lock);
}

void Slot::say_goodbye() {
  Lock lock(mutex_);
  goodbye_due_ = true;
  if (const auto session = current_) session->say_goodbye(false);
  settle(lock);
}

void Slot::abort(bool with_goodbye, const std::string& why) {
  Lock lock(mutex_);
  goodbye_due_ = true;
  const auto session = current_;
  if (!session) return;
  if (cut_off_.why.empty()) cut_off_.why = why;
  if (with_goodbye) {
    session->say_goodbye(true);
    settle(lock);
  }
  session->end(*closing_);
}

void Slot::abort_if_stalled(Duration elapsed) {
  std::string why;
  {
    const Lock lock(mutex_);
    if (!current_ || !current_->has_stalled(elapsed)) return;
    why = cat(current_->live() ? "it took nothing for " : "it did not join within ",
              context_->settings.transfer_timeout, " (transfer_timeout)");
  }
  abort(true, why);
}

std::string Slot::cut_off() {
  const Lock lock(mutex_);
  const auto& [sends, rest, why] = cut_off_;
  if (sends == 0) return rest.empty() ? "" : cat(rest, ": ", why);
  return cat(sends, sends == 1 ? " send" : " sends", " to rank ", rank_,
             sends == 1 ? " was" : " were", " cut off: ", why);
}

void Slot::close() {
  const Lock lock(mutex_);
  last_.reset();
}

bool Slot::owes_first_session() {
  const Lock lock(mutex_);
  return current_ && !current_->live() && current_->outbound().unfinished() != 0;
}

bool Slot::has_session() {
  const Lock lock(mutex_);
  return current_ != nullptr;
}

bool Slot::spent() {
  const Lock lock(mutex_);
  found_spent_ =
      !(current_ && current_->live()) &&
      std::ranges::none_of(ended_, [&](const auto& session) { return has_news(*session); });
  return found_spent_;
}

}  // namespace manyworld::detail
