// A world's collectives: their queue, their notes, and how they fail.
#include "worlds/collectives/collectives.hpp"

#include "core/access.hpp"

namespace manyworld::detail {
namespace {

using State = Gate::State;

/// This thread will look at these collectives' notes next, so nobody else need be woken for them.
thread_local const Collectives* polled_here = nullptr;

}  // namespace

std::shared_ptr<Collectives> Collectives::make(std::shared_ptr<Context> context,
                                               std::uint64_t incarnation) {
  auto made = std::make_shared<Collectives>(std::move(context), incarnation);
  made->timer_.emplace(*made->context_->loop,
                       weakly(made->weak_from_this(), &Collectives::on_timer));
  return made;
}

Collectives::Collectives(std::shared_ptr<Context> context, std::uint64_t incarnation)
    : context_(std::move(context)),
      rank_(context_->settings.options.rank),
      size_(context_->settings.options.size),
      gate_(rank_, size_, incarnation),
      sessions_(std::make_shared<SessionsByRank>(static_cast<std::size_t>(size_))) {}

Work<void> Collectives::start(const CollectiveRequest& request, const CollectiveOptions& options) {
  auto op = std::make_unique<Op>(shared_from_this(), options.timeout);
  try {
    const CollectiveCall& call = op->call.emplace(request, rank_, size_);
    if (call.gpu != nullptr) op->written = call.gpu->mark(options.stream);
  } catch (const Exception& error) {
    return refused_work(*context_, context_->error(error.code(), -1, "cannot ",
                                                   name_of(request.kind), ": ", error.what()));
  }
  return post(std::move(op));
}

Work<void> Collectives::regroup(const WaitOptions& options) {
  return post(std::make_unique<Op>(shared_from_this(), options.timeout));
}

Work<void> Collectives::post(std::unique_ptr<Op> owned) {
  Op& op = *owned;
  Work<void> work(owned.release());
  handle([&] {
    if (closed_) return op.fail(*closed_);
    queue_.emplace_back(op);
    wake_at(op.deadline);
    const std::size_t limit = context_->settings.options.max_pending_sends;
    if (queue_.size() <= limit) return;
    // If only this one failed, the next would be matched with the others' previous one.
    give_up(
        context_->error(Errc::queue_full, -1, limit,
                        " collectives are unfinished; wait for some, or raise max_pending_sends"),
        Errc::cancelled, "had too many unfinished collectives");
  });
  return work;
}

void Collectives::Op::request_cancel() {
  owner_->handle([&] {
    if (ended() || forced_error) return;
    owner_->give_up(owner_->context_->error(Errc::cancelled, -1, "the ", name(), " was cancelled"),
                    Errc::cancelled, cat("cancelled its ", name()));
  });
}

Poll Collectives::poll(Op& op) {
  std::shared_ptr<const SessionsByRank> sessions;
  {
    const Lock lock(mutex_);
    // A worker has the next step, and does its own polling.
    const Op::Stage stage = queue_.empty() ? Op::Stage::running : queue_.front()->stage;
    if (stage == Op::Stage::running || stage == Op::Stage::awaiting_stream) return Poll::pointless;
    sessions = sessions_;
  }
  polled_here = this;
  const Poll outcome = poll_all(*sessions, op);
  polled_here = nullptr;
  const auto has_notes = [](const auto& session) { return session && session->has_gate_notes(); };
  if (std::ranges::any_of(*sessions, has_notes)) handle([] {});
  return outcome;
}

void Collectives::mark_sleeping(Op& op) {
  const Lock lock(mutex_);
  if (op.ended()) return;
  if (!std::exchange(op.sleeping, true)) ++sleeping_ops_;
  if (queue_.front()->stage != Op::Stage::running) unpark_all(*sessions_);
}

// One that fails at once has ended before it can be detached, so its report is taken back.
void Collectives::abandon(Op& op) {
  const Lock lock(mutex_);
  op.abandoned = true;
  if (op.reports_loss_of) std::exchange(op.reports_loss_of, nullptr)->withdraw_loss_report();
}

void Collectives::wake_at(TimePoint deadline) {
  if (deadline >= next_deadline_ || closed_) return;
  next_deadline_ = deadline;
  timer_->arm(deadline);
}

void Collectives::on_timer() {
  handle([&] {
    const TimePoint now = Clock::now();
    next_deadline_ = never;
    for (const Ref<Op>& op : queue_) {
      if (op->forced_error) continue;
      if (op->deadline <= now) {
        const std::vector<int> ranks = gate_.awaited();
        const std::string how = cat(op->name(), " timed out after ", *op->timeout, awaited());
        give_up(context_->error(Errc::timeout, ranks.empty() ? -1 : ranks.front(), "the ", how),
                Errc::timeout, "gave up: its " + how);
      } else if (op->stalls_at <= now) {
        op->stalls_at = never;
        gate_.stop({Errc::peer_lost, -1, op->stall}, actions_);
      }
      if (!op->forced_error) wake_at(std::min(op->deadline, op->stalls_at));
    }
  });
}

std::string Collectives::awaited() const {
  constexpr std::size_t max_named = 16;
  const std::vector<int> ranks = gate_.awaited();
  if (ranks.empty()) {
    return gate_.state() == State::asking
               ? ", waiting for every rank to call regroup() or its first collective"
               : "";
  }
  std::string text = ranks.size() == 1 ? ", waiting for rank " : ", waiting for ranks ";
  for (std::size_t i = 0; i < std::min(ranks.size(), max_named); ++i) {
    text += cat(i == 0 ? "" : ", ", ranks[i]);
  }
  return ranks.size() > max_named ? cat(text, " and ", ranks.size() - max_named, " more") : text;
}

std::string Collectives::obstacle() {
  const Lock lock(mutex_);
  if (gate_.state() == State::broken) return gate_.cause().text + "; call regroup()";
  return gate_.state() == State::asking ? "no epoch is open" + awaited() : "";
}

void Collectives::give_up(const Error& error, Errc for_others, std::string_view what_happened) {
  for (const Ref<Op>& op : queue_) {
    if (!op->forced_error) op->forced_error = error;
  }
  gate_.stop({for_others, rank_, cat("rank ", rank_, " ", what_happened)}, actions_);
}

std::size_t Collectives::close(const Error& error) {
  std::size_t dropped = 0;
  handle([&] {
    for (const Ref<Op>& op : queue_) dropped += op->call && op->abandoned ? 1 : 0;
    closed_ = error;
    timer_.reset();
    give_up(error, error.code == Errc::closed ? Errc::peer_left : Errc::peer_lost,
            "left the world");
  });
  const Lock lock(mutex_);
  sessions_ = std::make_shared<SessionsByRank>(sessions_->size());
  blamed_.reset();
  return dropped;
}

void Collectives::replace_session(int rank, std::shared_ptr<Session> session) {
  auto sessions = std::make_shared<SessionsByRank>(*sessions_);
  (*sessions)[static_cast<std::size_t>(rank)] = std::move(session);
  sessions_ = std::move(sessions);
}

void Collectives::on_joined(const std::shared_ptr<Session>& session) {
  const auto on_notes = [weak = weak_from_this(), loop = context_->loop.get(), self = this] {
    if (polled_here == self) return;
    // It only posts, because the slot's mutex is held.
    const auto alive = weak.lock();
    if (!alive || alive->read_posted_.exchange(true)) return;
    loop->post([alive] {
      alive->read_posted_ = false;
      alive->handle([] {});
    });
  };
  handle([&] {
    if (closed_) return;
    session->listen_for_gate_notes(on_notes);
    replace_session(session->rank(), session);
    gate_.on_joined(session->rank(), session->identity().incarnation, actions_);
  });
}

void Collectives::on_parted(const Error& loss) {
  handle([&] {
    if (closed_) return;
    // A rank may exit as soon as it has finished, when all that this one needs is on the links.
    if (!queue_.empty()) poll_all(*sessions_, *queue_.front());
    advance();
    gate_.on_parted(
        loss.rank,
        {loss.code == Errc::peer_left ? loss.code : Errc::peer_lost, loss.rank, loss.cause},
        actions_);
    find_blamed_session();
    replace_session(loss.rank, nullptr);
  });
}

void Collectives::advance() {
  read_notes();
  for (;;) {
    send_notes();
    if (gate_.state() != State::open) drop_groups();
    find_blamed_session();
    if (queue_.empty()) return;
    Op& op = *queue_.front();
    const auto before = std::pair(op.stage, gate_.state());
    step(op);
    if (op.ended()) {
      sleeping_ops_ -= op.sleeping ? 1 : 0;
      queue_.pop_front();
    } else if (before == std::pair(op.stage, gate_.state())) {
      return;
    }
  }
}

void Collectives::read_notes() {
  for (const std::shared_ptr<Session>& session : *sessions_) {
    if (!session || !session->has_gate_notes()) continue;
    session->take_gate_notes(notes_);
    for (ByteReader in(notes_.bytes()); in.remaining() != 0;) {
      if (on_note(session->rank(), std::as_bytes(std::span(in.text())))) continue;
      session->end_as_lost("it broke the protocol of the collectives");
      break;
    }
    notes_.clear();
  }
}

bool Collectives::on_note(int rank, ConstBytes bytes) {
  const std::optional<GateNote> note = decode_gate_note(bytes, size_);
  if (!note) return false;
  if (note->kind != GateNote::Kind::group) return gate_.on_note(rank, *note, actions_);
  if (gate_.state() != State::open || note->epoch != gate_.epoch()) return true;
  const std::shared_ptr<Group> group = group_on(note->route);
  ByteReader in(note->payload);
  return group && group->on_control(rank, in) && in.ok();
}

void Collectives::send_notes() {
  for (const Gate::Action& action : actions_) tell(action.to_rank, action.note);
  actions_.clear();
}

void Collectives::tell(int rank, const GateNote& note) const {
  Session* session = (*sessions_)[static_cast<std::size_t>(rank)].get();
  if (session != nullptr) session->send_gate_note(note);
}

void Collectives::drop_groups() {
  while (!groups_.empty()) {
    std::shared_ptr<Group> group = std::move(groups_.extract(groups_.begin()).mapped());
    group->abort();
    Context::retire(context_, std::move(group));
  }
}

void Collectives::fail(Op& op) {
  if (op.forced_error) return op.fail(*op.forced_error);
  const Cause& cause = gate_.cause();
  Error error = context_->error(cause.code, cause.rank, "the ", op.name(), " failed: ", cause.text,
                                cause.witness == rank_ || cause.witness == cause.rank
                                    ? ""
                                    : cat(", says rank ", cause.witness),
                                "; collectives fail until regroup()");
  if (blamed_ && blamed_->rank() == cause.rank) {
    error.peer = Access::handle<Peer>(blamed_);
    // Before the program can go on to talk to the replacement.
    if (!op.abandoned) {
      blamed_->report_loss();
      op.reports_loss_of = blamed_;
    }
  }
  op.fail(std::move(error));
}

void Collectives::find_blamed_session() {
  if (std::exchange(blame_epoch_, gate_.epoch()) != gate_.epoch()) {
    blame_found_ = false;
    blamed_.reset();
  }
  if (gate_.state() != State::broken || std::exchange(blame_found_, true)) return;
  const Cause& cause = gate_.cause();
  const bool loss = cause.code == Errc::peer_lost || cause.code == Errc::peer_left;
  if (loss && cause.rank >= 0) blamed_ = (*sessions_)[static_cast<std::size_t>(cause.rank)];
}

}  // namespace manyworld::detail
