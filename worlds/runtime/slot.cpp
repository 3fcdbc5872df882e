// Slot: one other rank of a world, across all its sessions.
#include "worlds/runtime/slot.hpp"

#include <algorithm>

namespace manyworld::detail {
namespace {

void review_closing_later(const Context& context) {
  context.tell_owner([](SessionOwner& owner) { owner.review_closing(); });
}

}  // namespace

/// The Work of a withheld send. It has failed with the loss, and tells the slot what the program
/// does with that. If the member leaves before the program has looked, the send goes after all, and
/// this has its result instead.
class Slot::WithheldOp final : public PlainOperation<void> {
 public:
  WithheldOp(std::shared_ptr<Slot> slot, const std::shared_ptr<Session>& lost, SendOp& send,
             WithheldSends::Id id)
      : PlainOperation(slot->context_->callbacks),
        slot_(std::move(slot)),
        lost_(lost->ordinal()),
        send_(send),
        id_(id) {
    fail(lost->loss());
  }

  bool claim() noexcept override {
    if (!PlainOperation::claim()) return false;
    decide([&]() MW_UNDER_SLOT_LOCK {
      slot_->withheld_.forget(id_);
      slot_->ledger_.add_report(lost_);
    });
    return true;
  }

  void cancel() noexcept override {
    decide([&]() MW_UNDER_SLOT_LOCK {
      cancelled_ = true;
      slot_->withheld_.forget(id_);
    });
    if (was_sent()) send_->cancel();
  }

  bool wait_for(Duration timeout) noexcept override {
    return !was_sent() || send_->wait_for(timeout);
  }

  Result<void> take() override { return was_sent() ? send_->take() : PlainOperation::take(); }

  void on_done(std::unique_ptr<Callback> callback) override {
    if (!was_sent()) return PlainOperation::on_done(std::move(callback));
    auto run = [keeps_alive = Ref(*this), own = std::move(callback)] { own->run(); };
    send_->on_done(std::make_unique<CallbackOf<decltype(run)>>(std::move(run)));
  }

 private:
  void abandon(bool /*detached*/) override {
    decide([&]() MW_UNDER_SLOT_LOCK {
      if (cancelled_ || slot_->withheld_.mark_dropped(id_, Clock::now())) return;
      slot_->count_unread_failure(*failure());
    });
  }

  /// It can become true only while the program has neither read, cancelled nor dropped the Work.
  bool was_sent() {
    return !inherited() &&
           slot_->locked([&]() MW_UNDER_SLOT_LOCK { return send_->session != nullptr; });
  }

  template <class F>
  void decide(F&& outcome) {
    if (inherited()) return;
    slot_->transact(nullptr, [&](BareLock& /*lock*/) MW_UNDER_SLOT_LOCK {
      if (!std::exchange(decided_, true)) --slot_->unread_withheld_;
      if (!send_->session) outcome();
    });
  }

  const std::shared_ptr<Slot> slot_;
  const SessionNumber lost_;
  const Ref<SendOp> send_;
  const WithheldSends::Id id_;
  bool decided_ MW_SLOT_GUARDED = false;
  bool cancelled_ MW_SLOT_GUARDED = false;
};

std::shared_ptr<Slot> Slot::make(std::shared_ptr<Context> context, int rank) {
  auto slot = std::make_shared<Slot>(std::move(context), rank);
  slot->locked([&]() MW_UNDER_SLOT_LOCK { slot->make_session(); });
  return slot;
}

Slot::Slot(std::shared_ptr<Context> context, int rank)
    : context_(std::move(context)),
      rank_(rank),
      inbox_(*context_->settings.inbox),
      ledger_(2 * context_->settings.timeout) {}

void Slot::make_session() {
  current_ = Session::make({shared_from_this(), context_, rank_, traffic_, latencies_},
                           router_.start_session());
}

// ---- After each input

[[gnu::noinline]] void Slot::make_progress(Session* session, BareLock& lock) {
  if (session != nullptr && (has_effects(*session) || session != current_.get())) absorb(*session);
  serve_inbox();
  if (undisturbed() && current_->idle() && !has_effects(*current_)) return;

  if (current_) absorb(*current_);
  if (!ended_sessions_.empty()) review_ended_sessions();
  if (!current_) return;
  if (closing_ && !current_->live()) review_closing_later(*context_);
  // A copy, since it may end, and another thread may replace it while this one copies unlocked.
  const std::shared_ptr<Session> flushed = current_;
  flushed->flush(lock, leftovers(), inbox_.active());
  if (!has_effects(*flushed)) return;
  absorb(*flushed);
  if (flushed->ended()) make_progress(nullptr, lock);
}

[[gnu::noinline]] void Slot::catch_up(Session& session, BareLock& lock) {
  try {
    if (session.burst_.gathered() != 0) session.write(lock);
    absorb(session);
  } catch (const std::exception& failure) {
    end_after_exception(&session, failure, lock);
  }
}

[[gnu::noinline]] void Slot::end_after_exception(Session* session, const std::exception& failure,
                                                 BareLock& lock) {
  const auto* typed = dynamic_cast<const Exception*>(&failure);
  const bool no_memory = dynamic_cast<const std::bad_alloc*>(&failure) != nullptr;
  const Errc code = typed != nullptr ? typed->code()
                    : no_memory      ? Errc::resource_exhausted
                                     : Errc::internal;
  if (current_) {
    current_->core_.end(context_->error(code, rank_, "the session with rank ", rank_,
                                        " cannot go on: ", printable(failure.what())));
  }
  make_progress(session, lock);
  serve_inbox();
}

[[gnu::noinline]] void Slot::absorb(Session& session) {
  if (session.effects_.has_signals()) session.carry_out_effects();
  if (std::exchange(session.end_is_news_, false)) on_session_ended(session);
  while (Request* request = session.effects_.finished.pop()) {
    if (request->kind == Request::Kind::send) {
      complete(static_cast<SendOp&>(*request));
    } else if (request->kind == Request::Kind::receive) {
      complete(static_cast<RecvOp&>(*request));
    } else {
      auto& op = static_cast<StreamOp&>(*request);
      op.store_error(std::move(op.error));
      outbox_.add(op);
    }
  }
  if (&session == current_.get()) return;
  session.prefetcher_.settle();
  if (closing_) return keep_within_reach(session);
  const SessionCore& core = session.core_;
  router_.update(session.ordinal(),
                 {core.queued_messages(), core.pending_receives(), core.backlog()});
  ended_sessions_.try_emplace(session.ordinal(), session.shared_from_this());
}

void Slot::on_session_ended(Session& session) {
  const Error loss = session.loss();
  const TimePoint now = Clock::now();
  if (loss.peer && loss.code != Errc::peer_left && loss.code != Errc::closed) {
    ++counters_.losses;
    lost_at_ = now;
  }
  last_loss_ = loss.cause;
  last_ = std::exchange(current_, nullptr);
  // An evicted member's world closes, and that is what the inbox reports.
  ledger_.record(session.ordinal(), loss.code != Errc::evicted, now);
  const SessionCore& core = session.core_;
  router_.on_session_ended({core.queued_messages(), core.pending_receives(), core.backlog()});
  if (closing_) {
    router_.forget_all();
    if (!session.rest_cut_off_.empty())
      lost_sends_.on_rest_cut_off(session.rest_cut_off_, loss.cause);
  }
  context_->tell_owner([ended = last_](SessionOwner& owner) { owner.on_session_ended(ended); });
}

template <class Op>
void Slot::store_error(Op& op) {
  op.error->peer = op.session->peer();
  op.store_error(std::move(op.error));
  op.reports_loss = op.failed_with_loss && !op.dropped;
  if (op.reports_loss) ledger_.add_report(op.session->ordinal());
}

void Slot::complete(SendOp& op) {
  op.session->parking_.remove_sleeper(op);
  if (op.error) {
    store_error(op);
    if (op.failure()->code == Errc::too_large) ++counters_.sends_refused;
    lost_sends_.on_failed(*op.failure(), op.dropped);
    wake_at(lost_sends_.log_due());
  } else {
    latencies_.record(op.timed_as, op.started);
  }
  outbox_.add(op);
}

void Slot::complete(RecvOp& op) {
  if (!op.error && !op.returns_message) {
    latencies_.record(&Latencies::delivery, op.provenance.timed_from);
    return complete_at_once(op);
  }
  op.session->parking_.remove_sleeper(op);
  if (op.error) store_error(op);
  outbox_.add(op);
}

void Slot::review_ended_sessions() {
  release_withheld();
  router_.forget_finished(inbox_.active());
  std::erase_if(ended_sessions_,
                [&](const auto& entry) MW_THREAD_SAFETY(no_thread_safety_analysis) {
                  return !router_.remembers(entry.first);
                });
  if (context_->accepted && !current_ && !router_.has_news(inbox_.active())) {
    review_closing_later(*context_);
  }
}

// ---- Operations by rank

[[gnu::flatten]] Work<void> Slot::send(std::span<const Tensor> tensors,
                                       const SendOptions& options) {
  if (PlainFrame::fits(options.metadata, tensors)) {
    const PlainFrame frame(options.metadata, tensors[0]);
    const auto send_at_once = [&]() MW_UNDER_SLOT_LOCK {
      if (!undisturbed() || !current_->driver_.send_at_once(frame, options.tag)) return false;
      router_.reach_current();
      return true;
    };
    if (locked(send_at_once)) return sent_work(*context_);
  }
  return post(tensors, options);
}

[[gnu::noinline]] Work<void> Slot::post(std::span<const Tensor> tensors,
                                        const SendOptions& options) {
  auto owned = std::make_unique<SendOp>(*context_, rank_, tensors, options);
  SendOp& op = *owned;
  if (op.strided) {
    const auto session = live_session();
    op.pack(*context_, rank_, session ? session->peer_limits() : wire_limits);
  }
  // It is declared out here, since dropping a Work takes the lock.
  Work<void> work;
  for (bool copied = false; !work.valid(); copied = true) {
    // A withheld send ends at once, and so must not read the caller's tensors afterwards.
    if (copied) op.keep_copies(*context_, rank_);
    transact(nullptr, [&](BareLock& lock) MW_UNDER_SLOT_LOCK {
      if (closing_) {
        work = refused_work(*context_, op.refusal && current_ ? *op.refusal : closing_error());
        return false;
      }
      if (!router_.undisturbed() && !op.refusal) {
        if (withholds()) {
          if (copied) work = withhold(*owned.release());
          return false;
        }
        release_withheld();
      }
      op.session = op.refusal && current_ ? current_ : route(nullptr);
      count_refusal(op);
      work = Work<void>(owned.release());
      if (op.session->post(op, lock)) make_progress(op.session.get(), lock);
      return false;
    });
  }
  return work;
}

[[gnu::flatten]] Work<Message> Slot::receive(std::unique_ptr<RecvOp> op) {
  const auto wait_at_once = [&]() MW_UNDER_SLOT_LOCK {
    if (!undisturbed() || !current_->wait_at_once(*op)) return false;
    router_.reach_current();
    op->session = current_;
    op->add_reference_unshared();
    return true;
  };
  if (!op->refusal && locked(wait_at_once)) return Work<Message>(op.release());
  return post(std::move(op));
}

[[gnu::noinline]] Work<Message> Slot::post(std::unique_ptr<RecvOp> op) {
  if (op->refusal) return failed_work<Message>(std::move(*op->refusal), context_->callbacks);
  // It is declared out here, since dropping a Work takes the lock.
  Work<Message> work;
  transact(nullptr, [&](BareLock& lock) MW_UNDER_SLOT_LOCK {
    RecvOp& posted = *op;
    if (!closing_) {
      posted.session = route(&posted);
    } else if (const auto returned = returned_.lock()) {
      posted.session = returned->session_for(posted);
    }
    if (!posted.session) {
      work = failed_work<Message>(closing_error(), context_->callbacks);
      return false;
    }
    work = Work<Message>(op.release());
    posted.session->post(posted);
    make_progress(posted.session.get(), lock);
    return false;
  });
  return work;
}

std::size_t Slot::discard(Tag tag) {
  std::size_t count = 0;
  transact(nullptr, [&](BareLock& /*lock*/) MW_UNDER_SLOT_LOCK {
    if (current_) count += current_->core_.discard(tag);
    for (const auto& [number, session] : ended_sessions_) {
      if (!router_.reachable(number)) continue;
      count += session->core_.discard(tag);
      absorb(*session);
    }
  });
  return count;
}

std::shared_ptr<Session> Slot::route(const Receive* receive) {
  SessionNumber oldest_with_message = 0;
  for (const auto& [number, session] : ended_sessions_) {
    if (receive == nullptr || oldest_with_message != 0) break;
    if (router_.reachable(number) && session->core_.has_queued(receive->tag)) {
      oldest_with_message = number;
    }
  }
  return session_numbered(router_.route(oldest_with_message));
}

const std::shared_ptr<Session>& Slot::session_numbered(SessionNumber number) const {
  if (current_ && current_->ordinal() == number) return current_;
  return last_->ordinal() == number ? last_ : ended_sessions_.at(number);
}

Error Slot::closing_error() const {
  Error error = *closing_;
  if (error.rank < 0) error.rank = rank_;
  return error;
}

// ---- Dropped Works, and reports of losses

void Slot::on_dropped(SendOp& op) {
  op.dropped = true;
  if (std::exchange(op.reports_loss, false)) withdraw_report(*op.session);
  const Error* failure = op.failure();
  if (failure == nullptr) return;
  count_unread_failure(*failure);
  op.session->core_.on_unread_send_failure(*failure);
}

void Slot::on_dropped(RecvOp& op) {
  op.dropped = true;
  if (std::exchange(op.reports_loss, false)) withdraw_report(*op.session);
}

void Slot::add_collective_report(const Session& session) {
  if (&session == current_.get()) return ledger_.add_early_report(session.ordinal(), Clock::now());
  ledger_.add_report(session.ordinal());
}

void Slot::withdraw_report(const Session& session) { ledger_.withdraw_report(session.ordinal()); }

bool Slot::withdraw_inbox_report(const Session& session) {
  return !found_spent_ && (closing_ || ledger_.withdraw_inbox_report(session.ordinal()));
}

bool Slot::inbox_can_reach(const Session& session) const {
  return !found_spent_ && router_.reachable(session.ordinal());
}

void Slot::keep_within_reach(Session& session) {
  if (!deserted_ || !router_.reachable(session.ordinal())) return;
  while (inbox_.active() && session.core_.prepare_message_for_inbox()) {
    InboxImpl::Kept kept{session.shared_from_this()};
    session.core_.take_for_inbox(kept.message, kept.provenance);
    kept.message.from = Access::handle<Peer>(kept.session);
    if (InboxOp* op = inbox_.take_pending_or_keep(std::move(kept))) outbox_.add(*op);
  }
  if (has_effects(session)) return absorb(session);
  if (const auto returned = returned_.lock()) returned->keep(session);
}

void Slot::warn_if_out_of_reach() const {
  if (!deserted_ || inbox_.active() || !returned_.expired()) return;
  context_->write_log(LogLevel::warning, "a message from rank ", rank_,
                      " is left to its Peer alone: its receive was dropped after the world had "
                      "closed, and no handle of the world is left");
}

// ---- Sends that nobody waits for

bool Slot::withholds() const { return current_ && router_.unreported_loss() != 0; }

Work<void> Slot::withhold(SendOp& op) {
  withheld_for_ = router_.unreported_loss();
  withheld_.make_room(context_->settings.options.max_pending_sends);
  const WithheldSends::Id id = withheld_.add(op);
  op.drop_reference();
  ++unread_withheld_;
  return Work<void>(new WithheldOp(shared_from_this(), session_numbered(withheld_for_), op, id));
}

void Slot::release_withheld() {
  if (withheld_.empty()) return;
  // Once other sends can reach the replacement, these must not come after them.
  const bool last_call = router_.unreported_loss() != withheld_for_;
  const TimePoint now = Clock::now();
  for (Ref<SendOp> op; (op = withheld_.take_next(last_call, now)).get() != nullptr;) {
    op->session = current_ ? current_ : last_;
    op->dropped = true;
    op->session->enqueue(*op);
    absorb(*op->session);
  }
  wake_at(withheld_.due());
}

void Slot::count_unread_failure(const Error& error) {
  lost_sends_.on_unread(error);
  wake_at(lost_sends_.log_due());
}

void Slot::wake_at(TimePoint due) {
  if (due == never || closing_) return;
  if (!timer_) timer_.emplace(*context_->loop, weakly(weak_from_this(), &Slot::on_timer));
  timer_->arm(due);
}

void Slot::on_timer() {
  transact(nullptr, [&](BareLock& /*lock*/) MW_UNDER_SLOT_LOCK {
    if (Clock::now() >= lost_sends_.log_due()) lost_sends_.write_log();
    wake_at(lost_sends_.log_due());
  });
}

// ---- The inbox

void Slot::take_turn(std::size_t limit) {
  transact(nullptr, [&](BareLock& /*lock*/) MW_UNDER_SLOT_LOCK {
    enlisted_ = false;
    offer_to_inbox(limit);
  });
}

void Slot::offer_to_inbox(std::size_t limit) {
  if (closing_) return;
  // An inbox that has never been asked visits every slot on its list when it first is.
  if (!inbox_.active()) enlisted_ = inbox_.enlist_while_inactive(shared_from_this());

  while (!enlisted_) {
    const RankRouter::InboxSource next = router_.next_for_inbox();
    if (next.session == 0) return;
    const std::shared_ptr<Session>& source = session_numbered(next.session);
    if (!next.loss && !source->core_.prepare_message_for_inbox()) {
      if (has_effects(*source)) absorb(*source);
      return;
    }
    InboxOp* op = inbox_.take_pending_or_enlist(
        *this, limit != 0, [&](InboxOp& pending) MW_THREAD_SAFETY(no_thread_safety_analysis) {
          hand_over(pending, source, next.loss);
        });
    enlisted_ = op == nullptr;
    if (enlisted_) return;
    outbox_.add(*op);
    if (source != current_) absorb(*source);
    --limit;
  }
}

void Slot::hand_over(InboxOp& op, const std::shared_ptr<Session>& source, bool loss) {
  op.session = source;
  if (loss) {
    ledger_.add_inbox_report(source->ordinal());
    return op.store_error(std::make_unique<Error>(source->loss()));
  }
  router_.on_message_for_inbox(source->ordinal());
  source->core_.take_for_inbox(op.value, op.provenance);
  op.value.from = Access::handle<Peer>(source);
  latencies_.record(&Latencies::delivery, op.provenance.timed_from);
}

// ---- Sessions come and go

std::shared_ptr<Session> Slot::attach(Connection connection) {
  std::shared_ptr<Session> session;
  transact(nullptr, [&](BareLock& /*lock*/) MW_UNDER_SLOT_LOCK {
    if (goodbye_due_) return;
    if (current_ && current_->live()) {
      current_->core_.lose("it has connected anew");
      absorb(*current_);
    }
    if (!current_) {
      make_session();
      if (closing_) current_->core_.begin_leaving(*closing_);
    }
    session = current_;
    session->attach(std::move(connection));
    identity_ = session->identity();
    ++counters_.sessions;
    found_spent_ = false;
    lost_sends_.on_new_session();
    latencies_.record(&Latencies::recovery, std::exchange(lost_at_, never));
  });
  return session;
}

std::shared_ptr<Session> Slot::live_session() {
  return locked(
      [&]() MW_UNDER_SLOT_LOCK { return current_ && current_->live() ? current_ : nullptr; });
}

Result<std::shared_ptr<Session>> Slot::latest_session() {
  return locked([&]() MW_UNDER_SLOT_LOCK -> Result<std::shared_ptr<Session>> {
    if (closing_) return *closing_;
    if (current_ && current_->live()) return current_;
    if (last_ && last_->identity().incarnation != 0) return last_;
    return context_->error(Errc::invalid_argument, rank_, "rank ", rank_, " has not joined");
  });
}

PeerStatus Slot::status() {
  const Transaction transaction(*this);
  PeerStatus status{.rank = rank_, .connected = current_ && current_->live()};
  if (!status.connected) status.reason = last_loss_;
  status.incarnation = identity_.incarnation;
  status.pid = identity_.pid;
  status.address = identity_.address;
  status.link = identity_.routes.link;
  status.route = identity_.routes.host;
  status.gpu_route = identity_.routes.gpu.route;
  status.gpu_route_reason = identity_.routes.gpu.reason;
  if (status.connected) current_->channels_.describe(status);
  status.route_reason = identity_.route_reason;
  status.link_encrypted = identity_.link_encrypted;
  status.route_encrypted = status.link_encrypted && status.route == status.link;
  status.gpu_route_encrypted = !status.gpu_route && status.route_encrypted;
  if (status.link_encrypted && status.gpu_route == Route::nccl) {
    const std::string& why_plain = identity_.routes.gpu.why_plain;
    status.gpu_route_encrypted = why_plain.empty();
    if (!why_plain.empty()) status.gpu_route_reason += "; not encrypted: " + why_plain;
  }
  status.death_watched =
      status.connected && current_->death_watch_ && current_->death_watch_->watching();

  const auto count = [&](const Session& session) MW_UNDER_SLOT_LOCK {
    const SessionCore& core = session.core_;
    status.pending_sends += core.unfinished_sends();
    status.pending_receives += core.pending_receives();
    if (!router_.reachable(session.ordinal())) return;
    status.queued_messages += core.queued_messages();
    status.queued_bytes += core.backlog().cost + core.backlog().prefetched;
  };
  for (const auto& [number, session] : ended_sessions_) count(*session);
  if (current_) count(*current_);

  status.counters = counters_;
  status.counters.sends_lost = lost_sends_.total();
  status.counters.messages_sent = traffic_.messages_sent;
  status.counters.messages_received = traffic_.messages_received;
  for (std::size_t route = 0; route < traffic_.bytes.size(); ++route) {
    const RouteBytes& bytes = traffic_.bytes[route];
    if (bytes.sent + bytes.received != 0) status.counters.bytes[static_cast<Route>(route)] = bytes;
  }
  status.latencies = latencies_.latencies();
  return status;
}

// ---- Closing

std::shared_ptr<ReturnedMessages> Slot::mark_deserted() {
  auto returned = std::make_shared<ReturnedMessages>();
  locked([&]() MW_UNDER_SLOT_LOCK {
    deserted_ = true;
    returned_ = returned;
  });
  return returned;
}

void Slot::begin_leaving(const Error& error) {
  transact(nullptr, [&](BareLock& /*lock*/) MW_UNDER_SLOT_LOCK {
    // The Works that are left over have been overtaken by later sends, and can no longer go.
    const std::size_t unsent = unread_withheld_ - withheld_.release_all();
    lost_sends_.begin_leaving(unsent);
    release_withheld();
    timer_.reset();
    closing_ = error;
    router_.forget_all();
    // A receive may have been dropped since the world was found to be deserted.
    for (const auto& [number, ended] : std::exchange(ended_sessions_, {}))
      keep_within_reach(*ended);
    inbox_.delist(*this);
    if (current_) current_->core_.begin_leaving(error);
  });
}

void Slot::say_goodbye() {
  transact(nullptr, [&](BareLock& /*lock*/) MW_UNDER_SLOT_LOCK {
    goodbye_due_ = true;
    if (current_) current_->core_.say_goodbye(false);
  });
}

void Slot::abort(bool with_goodbye, const std::string& why) {
  transact(nullptr, [&](BareLock& lock) MW_UNDER_SLOT_LOCK {
    goodbye_due_ = true;
    if (!current_) return;
    lost_sends_.blame(why);
    if (with_goodbye) {
      current_->core_.say_goodbye(true);
      make_progress(nullptr, lock);
    }
    if (current_) current_->core_.end(*closing_);
  });
}

void Slot::abort_if_stalled(Duration elapsed) {
  const std::string why = locked([&]() MW_UNDER_SLOT_LOCK -> std::string {
    if (!current_ || !current_->core_.has_stalled(elapsed, current_->driver_.unacknowledged_bytes(),
                                                  current_->channels_.busy())) {
      return {};
    }
    return cat(current_->live() ? "it took nothing for " : "it did not join within ",
               context_->settings.transfer_timeout, " (transfer_timeout)");
  });
  if (!why.empty()) abort(true, why);
}

void Slot::close() {
  locked([&]() MW_UNDER_SLOT_LOCK { last_.reset(); });
}

std::string Slot::cut_off() {
  return locked([&]() MW_UNDER_SLOT_LOCK { return lost_sends_.cut_off(); });
}

bool Slot::owes_first_session() {
  return locked([&]() MW_UNDER_SLOT_LOCK {
    return current_ && !current_->live() && current_->core_.unfinished_sends() != 0;
  });
}

bool Slot::has_session() {
  return locked([&]() MW_UNDER_SLOT_LOCK { return current_ != nullptr; });
}

bool Slot::spent() {
  return locked([&]() MW_UNDER_SLOT_LOCK {
    found_spent_ = !(current_ && current_->live()) && !router_.has_news(inbox_.active());
    return found_spent_;
  });
}

}  // namespace manyworld::detail
