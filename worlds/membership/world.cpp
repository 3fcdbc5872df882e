// One membership of a world: its readiness, events, status and closing.
#include "worlds/membership/world.hpp"

#include <algorithm>

#include "core/access.hpp"
#include "worlds/collectives/collectives.hpp"
#include "worlds/manager/event_delivery.hpp"
#include "worlds/manager/event_file.hpp"
#include "worlds/runtime/inbox.hpp"
#include "worlds/shrink/family.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

constexpr Duration release_grace = 500ms;
/// How long a leave with no deadline waits for its resources, once its sessions have ended.
constexpr Duration longest_release = 5s;
constexpr int max_events_behind = 4096;
constexpr std::string_view not_joined = "it has not joined yet";

constexpr auto has_ended = [](const auto& op) { return op->ended(); };

std::string reason_not_ready(const std::vector<PeerStatus>& peers) {
  constexpr std::size_t max_named = 32;
  std::vector<std::string> ranks;
  std::vector<std::string> details;
  for (const PeerStatus& peer : peers) {
    if (peer.connected) continue;
    ranks.push_back(cat(peer.rank));
    const bool fresh = peer.reason != not_joined && std::ranges::count(details, peer.reason) == 0;
    if (fresh && details.size() < 3) details.push_back(peer.reason);
  }
  if (ranks.empty()) return {};
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0; i < std::min(ranks.size(), max_named); ++i) {
    text += cat(i == 0 ? "" : ", ", ranks[i]);
  }
  if (ranks.size() > max_named) text += cat(" and ", ranks.size() - max_named, " more");
  text += ranks.size() == 1 ? " is missing" : " are missing";
  for (const std::string& detail : details) text += "; " + detail;
  return text;
}

}  // namespace

std::shared_ptr<WorldImpl> WorldImpl::make(Plan plan, const Services& services) {
  auto world = std::make_shared<WorldImpl>();
  world->services_ = services;
  world->incarnation_ = plan.incarnation;
  world->address_ = plan.settings.address.text();
  const auto context = world->context_ =
      std::make_shared<Context>(std::move(plan.settings), std::move(plan.communicator), services);
  context->owner = world;
  context->accepted = plan.accepted;
  const WorldOptions& options = context->settings.options;
  for (int rank = 0; rank < options.size; ++rank) {
    world->slots_.push_back(rank == options.rank ? nullptr : Slot::make(context, rank));
    if (rank != options.rank) world->other_slots_.push_back(world->slots_.back().get());
  }
  world->branch_ = plan.branch ? std::move(plan.branch) : Family::found(options, plan.incarnation);
  world->branch_->world = world;
  world->branch_->context = context;
  world->collectives_ = Collectives::make(context, plan.incarnation, world->branch_);
  world->timer_.emplace(*services.loop, weakly(world->weak_from_this(), &WorldImpl::on_timer));
  world->connector_ = Connector::make(
      {context, services, world->slots_, std::move(plan.listeners), plan.incarnation, world});
  return world;
}

void WorldImpl::start() {
  const Job tick = [self = shared_from_this()] {
    const Lock lock(self->mutex_);
    if (self->connector_) self->connector_->tick();
  };
  // A world of one dials nobody, and has formed when `join` returns.
  if (slots_.size() == 1) return tick();
  context_->loop->post(tick);
}

Error WorldImpl::bad_rank(int other) const {
  if (other == rank()) {
    return context_->error(Errc::invalid_argument, other, "rank ", other, " is this member itself");
  }
  return context_->error(Errc::invalid_argument, other, "rank ", other,
                         " is out of range: this world has ranks 0 to ", size() - 1);
}

Work<void> WorldImpl::send(std::span<const Tensor> tensors, int dst,
                           const SendOptions& options) const {
  Slot* slot = slot_of(dst);
  return slot != nullptr ? slot->send(tensors, options) : refused_work(*context_, bad_rank(dst));
}

Work<Message> WorldImpl::receive(const std::optional<std::span<const Tensor>>& buffers, int src,
                                 const RecvOptions& options) const {
  Slot* slot = slot_of(src);
  if (slot == nullptr) return failed_work<Message>(bad_rank(src), context_->callbacks);
  return slot->receive(std::make_unique<RecvOp>(*context_, src, buffers, options));
}

std::size_t WorldImpl::discard(int src, Tag tag) const {
  Slot* slot = slot_of(src);
  return slot != nullptr ? slot->discard(tag) : 0;
}

Peer WorldImpl::peer(int other) const {
  Slot* slot = slot_of(other);
  return slot != nullptr ? Access::handle<Peer>(slot->live_session()) : Peer();
}

Result<void> WorldImpl::evict(int other, std::string_view reason) const {
  Slot* slot = slot_of(other);
  if (slot == nullptr) return bad_rank(other);
  const Result<std::shared_ptr<Session>> session = slot->latest_session();
  if (!session) return session.error();
  (*session)->evict(reason);
  return {};
}

Work<void> WorldImpl::start_collective(const CollectiveRequest& request,
                                       const CollectiveOptions& options) const {
  return collectives_->start(request, options);
}

HelloReply WorldImpl::evaluate_hello(const Hello& hello, const Endpoint& local) {
  const Lock lock(mutex_);
  if (connector_) return connector_->evaluate_hello(hello, local);
  return Refusal{RefusalCode::unknown_world, "that world has closed"};
}

void WorldImpl::admit(const Hello& hello, const Terms& terms, Connection connection) {
  const Lock lock(mutex_);
  // Another thread may have joined under this name since the review.
  if (connector_ && terms.incarnation == incarnation_)
    connector_->admit(hello, std::move(connection));
}

void WorldImpl::on_refused(const Hello& hello, const Refusal& refusal) {
  const Lock lock(mutex_);
  if (connector_ && !check_hello(context_->settings, context_->communicator, hello))
    connector_->on_refused(hello, refusal);
}

void WorldImpl::on_session_ended(const std::shared_ptr<Session>& session) {
  {
    const Lock lock(mutex_);
    if (!connector_) return;
    connector_->reap(session->rank());
    connector_->tick();
    if (context_->accepted && !context_->settings.inbox->active()) {
      services_.loop->post([tell = services_.on_deserted, name = name()] { tell(name); });
    }
  }
  review_closing();
}

void WorldImpl::on_roster(const Roster& roster) {
  const Lock lock(mutex_);
  if (connector_) connector_->on_roster(roster);
}

void WorldImpl::on_eviction(std::uint64_t incarnation) {
  const Lock lock(mutex_);
  if (!connector_) return;
  services_.evictions->add(incarnation);
  // It may have been evicted through an old Peer, after it had come back.
  for (Slot* each : other_slots_) {
    const auto session = each->live_session();
    if (!session || session->identity().incarnation != incarnation) continue;
    session->end_as_lost("evicted");
  }
}

void WorldImpl::run_locked(const Job& job) {
  const Lock lock(mutex_);
  job();
}

void WorldImpl::on_joined(const std::shared_ptr<Session>& session) {
  const PeerIdentity& who = session->identity();
  context_->write_log(LogLevel::info, "rank ", session->rank(), " joined from ", who.address,
                      ", pid ", who.pid, ", over ", to_string(who.routes.host), " (",
                      who.route_reason, ")");
  collectives_->on_joined(session);
  emit(EventKind::peer_joined, Access::handle<Peer>(session), {});
  review_waits();
  if (closing_) context_->tell_owner([](SessionOwner& owner) { owner.review_closing(); });
}

void WorldImpl::on_parted(const Error& loss) {
  if (loss.code == Errc::evicted) return on_fatal_error(loss);
  collectives_->on_parted(loss);
  if (closing_ && loss.code == closing_->code) return;
  const bool left = loss.code == Errc::peer_left;
  context_->write_log(left ? LogLevel::info : LogLevel::warning, loss.cause);
  emit(left ? EventKind::peer_left : EventKind::peer_lost, loss.peer, loss);
}

void WorldImpl::on_formed() {
  if (closing_) return;
  context_->write_log(LogLevel::info, "formed");
  emit(EventKind::formed, {}, {});
  review_waits();
}

void WorldImpl::on_fatal_error(Error error) {
  if (!closing_) {
    context_->write_log(LogLevel::error, error.cause);
    begin_closing(error);
    // Not under the world's lock, because the inbox may deliver other worlds' messages on this
    // thread.
    services_.loop->post(
        [inbox = context_->settings.inbox, error] { inbox->report_closing(error); });
  }
  if (phase_ >= Phase::overdue) return;
  phase_ = Phase::saying_goodbye;
  connector_->stop();
  for (Slot* each : other_slots_) each->abort(false, error.cause);
  leave_deadline_ = Clock::now();
  timer_->arm(leave_deadline_);
}

void WorldImpl::emit(EventKind kind, Peer subject, std::optional<Error> error) {
  record_event(services_, *context_, incarnation_, kind, subject, error);
  if (!services_.on_event) return;
  if (*queued_events_ >= max_events_behind && kind != EventKind::closed) {
    return context_->write_log(LogLevel::warning, "a ", to_string(kind),
                               " event was dropped, because on_event is far behind");
  }
  ++*queued_events_;
  Event event{kind, Access::handle<World>(shared_from_this()), std::move(subject),
              std::move(error)};
  post_event(context_->callbacks, services_.on_event, queued_events_, std::move(event));
}

WorldImpl::ReadyOp::ReadyOp(WorldImpl& world, Slot* only, std::optional<Duration> limit)
    : PlainOperation(world.context_->callbacks),
      slot(only),
      timeout(limit),
      deadline(deadline_after(limit)),
      world_(world.weak_from_this()) {}

void WorldImpl::ReadyOp::request_cancel() {
  if (const auto world = world_.lock()) world->cancel_wait(*this);
}

void WorldImpl::cancel_wait(ReadyOp& op) {
  const Lock lock(mutex_);
  if (op.ended()) return;
  op.fail(context_->error(Errc::cancelled, -1, "the wait was cancelled"));
  std::erase_if(ready_waits_, has_ended);
}

Work<void> WorldImpl::wait_ready(const WaitOptions& options) { return wait_for(nullptr, options); }

Work<void> WorldImpl::wait_connected(int other, const WaitOptions& options) {
  Slot* slot = slot_of(other);
  if (slot == nullptr) return failed_work<void>(bad_rank(other), context_->callbacks);
  return wait_for(slot, options);
}

Work<void> WorldImpl::wait_for(Slot* only, const WaitOptions& options) {
  auto& op = *new ReadyOp(*this, only, options.timeout);
  Work<void> work(&op);
  const Lock lock(mutex_);
  ready_waits_.emplace_back(op);
  review_waits();
  if (!op.ended()) timer_->arm(op.deadline);
  return work;
}

// It asks the slots and not the connector, since the caller may have seen a loss that the control
// thread has not handled yet.
bool WorldImpl::ready_for_a_waiter() const {
  if (!connector_->ever_formed()) return false;
  bool whole = true;
  for (Slot* each : other_slots_) whole = whole && each->live_session();
  return whole || !a_wait_succeeded_;
}

void WorldImpl::review_waits() {
  if (ready_waits_.empty()) return;
  const bool ready = !closing_ && ready_for_a_waiter();
  for (const Ref<ReadyOp>& op : ready_waits_) {
    if (closing_) {
      op->fail(*closing_);
    } else if (op->slot != nullptr ? op->slot->live_session() != nullptr : ready) {
      a_wait_succeeded_ = a_wait_succeeded_ || op->slot == nullptr;
      op->succeed();
    }
  }
  std::erase_if(ready_waits_, has_ended);
}

void WorldImpl::on_timer() {
  {
    const TimePoint now = Clock::now();
    const Lock lock(mutex_);
    for (const Ref<ReadyOp>& op : ready_waits_) {
      op->deadline > now ? timer_->arm(op->deadline) : time_out(*op);
    }
    std::erase_if(ready_waits_, has_ended);
  }
  review_closing();
}

void WorldImpl::time_out(ReadyOp& op) {
  std::vector<PeerStatus> missing = snapshot().peers;
  std::erase_if(missing, [&](const PeerStatus& each) {
    return each.connected || (op.slot != nullptr && each.rank != op.slot->rank());
  });
  op.fail(context_->error(Errc::timeout, missing.empty() ? -1 : missing.front().rank,
                          "not ready after ", *op.timeout, ": ", reason_not_ready(missing)));
}

WorldStatus WorldImpl::status() {
  const Lock lock(mutex_);
  return snapshot();
}

WorldStatus WorldImpl::snapshot() const {
  const Settings& settings = context_->settings;
  const WorldOptions& options = settings.options;
  WorldStatus status{options.name, options.rank,    options.size,
                     address_,     options.backend, settings.timeout};
  for (Slot* each : other_slots_) {
    PeerStatus& peer = status.peers.emplace_back(each->status());
    const std::string obstacle = connector_ ? connector_->obstacle(peer.rank) : "";
    if (!peer.connected && !obstacle.empty()) {
      peer.reason += (peer.reason.empty() ? "" : "; ") + obstacle;
    }
    if (!peer.connected && peer.reason.empty()) peer.reason = not_joined;
  }
  status.reason = closing_ ? closing_->cause : reason_not_ready(status.peers);
  status.ready = status.reason.empty();

  status.closed = closing_;
  if (!closing_) status.epoch = connector_->epoch();
  status.collectives_reason = closing_ ? closing_->cause : collectives_->obstacle();
  return status;
}

void WorldImpl::LeaveOp::finish(const std::optional<Error>& cut_off) {
  if (!cut_off) return succeed();
  fail(*cut_off);
  log_if_ended_and_dropped();
}

void WorldImpl::LeaveOp::log_if_ended_and_dropped() {
  if (ended_or_dropped_.exchange(true)) log_->write(LogLevel::error, failure()->message());
}

Work<void> WorldImpl::leave(std::optional<TimePoint> deadline) {
  auto& op = *new LeaveOp(*context_);
  Work<void> work(&op);
  const Lock lock(mutex_);
  if (phase_ == Phase::closed) {
    op.succeed();
    return work;
  }
  leaves_.emplace_back(op);
  if (!closing_) {
    left_by_choice_ = true;
    begin_closing(context_->error(Errc::closed, -1, "this process has left the world"));
  }
  if (!deadline) {
    progress_sampled_at_ = std::min(progress_sampled_at_, Clock::now());
  } else if (phase_ != Phase::overdue) {
    leave_deadline_ = std::min(leave_deadline_, *deadline);
  }
  context_->tell_owner([](SessionOwner& owner) { owner.review_closing(); });
  return work;
}

std::optional<Remains> WorldImpl::remains() {
  const Lock lock(mutex_);
  return find_remains();
}

std::optional<Remains> WorldImpl::find_remains() const {
  if (!context_->accepted || phase_ != Phase::open || context_->settings.inbox->active()) return {};
  if (std::ranges::any_of(other_slots_, [](Slot* each) { return each->live_session() != nullptr; }))
    return {};
  Remains weightiest = Remains::goodbye;
  for (Slot* each : other_slots_) {
    const auto last = each->latest_session();
    if (!last) continue;
    const PeerStatus peer = each->status();
    if (peer.queued_messages + peer.pending_receives != 0) return Remains::messages;
    if (peer.counters.losses != 0) weightiest = Remains::loss;
  }
  return weightiest;
}

bool WorldImpl::close_if_deserted() {
  std::vector<Error> losses;
  {
    const Lock lock(mutex_);
    if (find_remains().value_or(Remains::messages) == Remains::messages) return false;
    for (Slot* each : other_slots_) {
      connector_->reap(each->rank());
      const auto last = each->latest_session();
      if (last && !each->spent()) losses.push_back((*last)->loss());
    }
    if (closing_) return false;
    begin_closing_deserted(losses);
  }
  for (Error& loss : losses) context_->settings.inbox->report_closing(std::move(loss));
  review_closing();
  return true;
}

void WorldImpl::begin_closing(Error error, std::span<const Error> losses) {
  // The slots store the error. A Peer in it would refer back to them, and neither would be freed.
  error.peer = {};
  closing_ = std::move(error);
  phase_ = Phase::flushing;
  review_waits();
  collectives_cut_off_ = collectives_->close(*closing_);
  branch_->family->on_closing(*branch_, *closing_);
  for (Slot* each : other_slots_) {
    const auto loss = std::ranges::find(losses, each->rank(), &Error::rank);
    Error own = loss != losses.end() ? *loss : *closing_;
    own.peer = {};
    each->begin_leaving(own);
  }
  Context::retire_in_turn(context_, context_->memory.close_host_pool());
  Context::retire(context_, context_->memory.close_gpu_pool());
}

void WorldImpl::begin_closing_deserted(std::span<const Error> losses) {
  for (Slot* each : other_slots_) returned_messages_.push_back(each->mark_deserted());
  begin_closing(context_->error(Errc::closed, -1, "its members are gone"), losses);
  leave_deadline_ = Clock::now();
}

void WorldImpl::review_closing() {
  const Lock lock(mutex_);
  const auto any_slot = [&](bool (Slot::*test)(), bool value) {
    return std::ranges::any_of(other_slots_, [&](Slot* each) { return (each->*test)() == value; });
  };
  if (phase_ == Phase::open && context_->accepted && !any_slot(&Slot::spent, false)) {
    begin_closing_deserted();
  }
  if (phase_ == Phase::open || phase_ == Phase::closed) return;

  const TimePoint now = Clock::now();
  if (progress_sampled_at_ != never && phase_ != Phase::overdue) {
    abort_stalled_slots(now);
    if (!any_slot(&Slot::has_session, true)) {
      leave_deadline_ = std::min(leave_deadline_, now + longest_release);
    }
  }
  const bool due = now >= leave_deadline_;
  if (phase_ == Phase::flushing && !any_slot(&Slot::owes_first_session, true)) {
    phase_ = Phase::saying_goodbye;
    connector_->stop();
    for (Slot* each : other_slots_) each->say_goodbye();
  }
  if (due && phase_ == Phase::overdue) return finish_closing();
  if (due) {
    phase_ = Phase::overdue;
    leave_deadline_ = Clock::now() + release_grace;
    connector_->stop();
    for (Slot* each : other_slots_) each->abort(true, "the time for leaving was up");
  }
  const bool quiet = !any_slot(&Slot::has_session, true) && context_->resources == 0;
  if (phase_ != Phase::flushing && quiet) {
    std::shared_ptr<void> clean_up = context_->memory.stop_running();
    if (!clean_up) return finish_closing();
    Context::retire(context_, std::move(clean_up));
  }
  timer_->arm(leave_deadline_);
}

void WorldImpl::abort_stalled_slots(TimePoint now) {
  const Duration interval = std::min<Duration>(context_->settings.transfer_timeout / 8, 100ms);
  if (now >= progress_sampled_at_ + interval) {
    // A longer gap means that this process was paused, which is not the peers' fault.
    const Duration elapsed = std::min(now - std::exchange(progress_sampled_at_, now), 2 * interval);
    for (Slot* each : other_slots_) each->abort_if_stalled(elapsed);
  }
  timer_->arm(progress_sampled_at_ + interval);
}

std::optional<Error> WorldImpl::cut_off() const {
  constexpr std::size_t max_named = 8;
  if (!left_by_choice_) return {};
  Error error = context_->error(Errc::timeout, -1, "left too early");
  std::size_t ranks = 0;
  for (Slot* each : other_slots_) {
    const std::string missed = each->cut_off();
    if (missed.empty() || ++ranks > max_named) continue;
    if (ranks == 1) error.rank = each->rank();
    error.cause += cat(ranks == 1 ? ": " : "; ", missed);
  }
  if (ranks > max_named)
    error.cause += cat("; and likewise for ", ranks - max_named, " more ranks");
  if (collectives_cut_off_ != 0) {
    error.cause +=
        cat(ranks == 0 ? ": " : "; ", "collectives that nobody waited for were cut off (",
            collectives_cut_off_, ")");
  }
  return ranks + collectives_cut_off_ != 0 ? std::optional(error) : std::nullopt;
}

void WorldImpl::finish_closing() {
  for (Slot* each : other_slots_) {
    connector_->reap(each->rank());
    each->close();
  }
  // A world that ran out of time has not done this yet.
  Context::retire(context_, context_->memory.stop_running());
  phase_ = Phase::closed;
  connector_.reset();
  timer_.reset();
  services_.forget_world(context_->name());
  context_->write_log(LogLevel::info, "closed: ", closing_->cause);
  emit(EventKind::closed, {}, closing_);
  services_ = {};
  const std::optional<Error> missed = cut_off();
  for (const Ref<LeaveOp>& op : std::exchange(leaves_, {})) op->finish(missed);
}

}  // namespace manyworld::detail
