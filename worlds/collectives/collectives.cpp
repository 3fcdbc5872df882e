// Collectives: a world's queue of collectives, which it takes through their stages one at a time.
#include "worlds/collectives/collectives.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

/// Gloo and NCCL report no progress, so a call gets this long per byte, and to connect, on top of
/// the transfer timeout.
constexpr Duration time_per_byte = 100ns;
constexpr Duration time_to_connect = 30s;
constexpr Duration wait_for_real_cause = 100ms;

/// This thread will read these collectives' gate notes next, so nobody else need be woken for them.
thread_local const Collectives* polled_here = nullptr;

}  // namespace

std::shared_ptr<Collectives> Collectives::make(std::shared_ptr<Context> context,
                                               std::uint64_t incarnation,
                                               std::shared_ptr<Branch> branch) {
  auto made = std::make_shared<Collectives>(std::move(context), incarnation, std::move(branch));
  made->timer_.emplace(*made->context_->loop,
                       weakly(made->weak_from_this(), &Collectives::on_timer));
  return made;
}

Collectives::Collectives(std::shared_ptr<Context> context, std::uint64_t incarnation,
                         std::shared_ptr<Branch> branch)
    : context_(std::move(context)),
      rank_(context_->settings.options.rank),
      size_(context_->settings.options.size),
      gate_(context_, incarnation, std::move(branch),
            std::bind_front(&Collectives::make_group_sender, this)) {}

GroupSetup::Sender Collectives::make_group_sender(std::uint64_t epoch, Route route) {
  return [weak = weak_from_this(), epoch, route](int rank, ConstBytes bytes) {
    const auto self = weak.lock();
    if (!self) return;
    const Lock lock(self->mutex_);
    self->gate_.send_group_control(epoch, route, rank, bytes);
  };
}

Work<void> Collectives::start(const CollectiveRequest& request, const CollectiveOptions& options) {
  auto op = std::make_unique<Op>(shared_from_this(), options.timeout);
  if (enter_at_once(*op, request)) return Work<void>(op.release());
  return check_and_post(std::move(op), request, options);
}

bool Collectives::enter_at_once(Op& op, const CollectiveRequest& request) {
  const Lock lock(mutex_);
  if (closed_ || !queue_.empty() || !PlainCall::fits(request, size_, gate_.max_inlined_bytes()) ||
      !gate_.can_enter_at_once()) {
    return false;
  }
  try {
    context_->deleters->claim(request.inputs);
    op.plain.emplace(request, rank_);
  } catch (const Exception&) {
    return false;  // The long way meets the same error, and reports it.
  }
  queue_.emplace_back(op);
  op.stage = Op::Stage::entered;
  gate_.enter_at_once(*op.plain);
  wake_at(op.deadline);
  return true;
}

[[gnu::noinline]] Work<void> Collectives::check_and_post(std::unique_ptr<Op> op,
                                                         const CollectiveRequest& request,
                                                         const CollectiveOptions& options) {
  try {
    const CollectiveCall& call = op->call.emplace(request, rank_, size_);
    if (call.gpu != nullptr) op->written = call.gpu->mark(options.stream);
  } catch (const Exception& error) {
    return refused_work(*context_, context_->error(error.code(), -1, "cannot ",
                                                   name_of(request.kind), ": ", error.what()));
  }
  try {
    context_->deleters->claim(op->call->inputs);
    context_->deleters->claim(op->call->outputs);
  } catch (const Exception& error) {
    // The other ranks have made this call, so it must break the epoch and not just be skipped.
    op->call.emplace().signature.kind = request.kind;
    return post(std::move(op), &error.error());
  }
  return post(std::move(op));
}

Work<void> Collectives::regroup(const WaitOptions& options) {
  return post(std::make_unique<Op>(shared_from_this(), options.timeout));
}

void Collectives::halt() {
  const Lock lock(mutex_);
  if (closed_) return;
  // The program may know of a loss that the gate has not heard of yet. That is the real cause.
  stop_if_a_session_has_ended();
  give_up(context_->error(Errc::cancelled, -1, "shrink() was called before it ended"),
          Errc::mismatch, "called shrink()");
  advance();
}

void Collectives::stop_if_a_session_has_ended() {
  for (const std::shared_ptr<Session>& session : *gate_.snapshot()) {
    if (!session || !session->ended()) continue;
    const Error loss = session->loss();
    gate_.stop({loss.code == Errc::peer_left ? loss.code : Errc::peer_lost, loss.rank, loss.cause});
  }
}

Work<void> Collectives::post(std::unique_ptr<Op> owned, const Error* refusal) {
  Op& op = *owned;
  Work<void> work(owned.release());
  const Lock lock(mutex_);
  if (closed_) {
    op.fail(*closed_);
    return work;
  }
  queue_.emplace_back(op);
  wake_at(op.deadline);
  // If only this one failed, the next would be matched with the other ranks' previous one.
  if (const std::size_t limit = context_->settings.options.max_pending_sends;
      queue_.size() > limit) {
    give_up(
        context_->error(Errc::queue_full, -1, limit,
                        " collectives are unfinished; wait for some, or raise max_pending_sends"),
        Errc::cancelled, "had too many unfinished collectives");
  }
  if (refusal != nullptr) give_up_for(op, *refusal);
  advance();
  return work;
}

Poll Collectives::poll(Op& op) {
  std::shared_ptr<const SessionsByRank> sessions;
  {
    const Lock lock(mutex_);
    // A worker has the next step, and does its own polling.
    const Op::Stage stage = queue_.empty() ? Op::Stage::running : queue_.front()->stage;
    if (stage == Op::Stage::running || stage == Op::Stage::awaiting_stream) return Poll::pointless;
    if (Op& first = *queue_.front(); first.plain && stage == Op::Stage::entered) {
      if (const Poll outcome = poll_at_once(first); outcome != Poll::pointless) return outcome;
    }
    sessions = gate_.snapshot();
  }
  return poll_the_long_way(op, *sessions);
}

Poll Collectives::poll_at_once(Op& first) {
  using Entries = GateDriver::Entries;
  const Entries entries = gate_.receive_at_once(*first.plain);
  if (entries == Entries::not_possible) return Poll::pointless;
  if (entries == Entries::awaited) return Poll::idle;
  if (entries == Entries::all_the_same) {
    gate_.finish_inline(*first.plain);
    first.succeed();
    pop_first();
  }
  if (!queue_.empty()) advance();
  return Poll::progressed;
}

[[gnu::noinline]] Poll Collectives::poll_the_long_way(Op& op, const SessionsByRank& sessions) {
  polled_here = this;
  const Poll outcome = poll_all(sessions, op);
  polled_here = nullptr;
  const auto has_notes = [](const auto& session) { return session && session->has_gate_notes(); };
  if (std::ranges::any_of(sessions, has_notes)) on_notes();
  return outcome;
}

void Collectives::mark_sleeping(Op& op) {
  const Lock lock(mutex_);
  if (op.ended()) return;
  if (!std::exchange(op.sleeping, true)) ++sleeping_ops_;
  if (queue_.front()->stage != Op::Stage::running) gate_.unpark_links();
}

void Collectives::cancel(Op& op) {
  const Lock lock(mutex_);
  if (!op.ended() && !op.forced_error) {
    give_up(context_->error(Errc::cancelled, -1, "the ", op.name(), " was cancelled"),
            Errc::cancelled, cat("cancelled its ", op.name()));
  }
  advance();
}

// A collective can fail before the program has had the chance to detach it. Nobody reads its error
// then, so the loss must be reported again.
void Collectives::abandon(Op& op) {
  const Lock lock(mutex_);
  op.abandoned = true;
  if (op.reports_loss_of) std::exchange(op.reports_loss_of, nullptr)->withdraw_loss_report();
}

void Collectives::on_notes() {
  const Lock lock(mutex_);
  advance();
}

void Collectives::wake_at(TimePoint deadline) {
  if (deadline >= next_deadline_ || closed_) return;
  next_deadline_ = deadline;
  timer_->arm(deadline);
}

void Collectives::on_timer() {
  const Lock lock(mutex_);
  const TimePoint now = Clock::now();
  next_deadline_ = never;
  for (const Ref<Op>& op : queue_) {
    if (op->forced_error) continue;
    if (op->stalls_at <= now && op->stage == Op::Stage::running) {
      op->stalls_at += gate_.take_paused_time(op->route);
    }
    if (op->deadline <= now) {
      const std::string how =
          cat(op->name(), " timed out after ", *op->timeout, gate_.describe_wait());
      give_up(context_->error(Errc::timeout, gate_.first_awaited(), "the ", how), Errc::timeout,
              "gave up: its " + how);
    } else if (op->stalls_at <= now) {
      op->stalls_at = never;
      stop_for_stall(*op);
    }
    if (!op->forced_error) wake_at(std::min(op->deadline, op->stalls_at));
  }
  advance();
}

void Collectives::stop_for_stall(Op& op) {
  // On a busy machine the timer can overtake the real cause, which names a rank.
  poll_all(*gate_.snapshot(), op);
  gate_.read_notes();
  stop_if_a_session_has_ended();
  gate_.stop({Errc::peer_lost, -1, op.stall});
}

std::string Collectives::obstacle() {
  const Lock lock(mutex_);
  return gate_.obstacle();
}

void Collectives::give_up(const Error& error, Errc for_others, std::string_view what_happened) {
  for (const Ref<Op>& op : queue_) {
    if (!op->forced_error) op->forced_error = error;
  }
  gate_.stop({for_others, rank_, cat("rank ", rank_, " ", what_happened)});
}

void Collectives::give_up_for(const Op& op, const Error& failure) {
  const std::string what = cat(op.name(), " failed: ", failure.cause);
  give_up(context_->error(failure.code, -1, "the ", what), Errc::cancelled, "gave up: its " + what);
}

std::size_t Collectives::close(const Error& error) {
  const Lock lock(mutex_);
  std::size_t dropped = 0;
  for (const Ref<Op>& op : queue_) dropped += !op->is_regroup() && op->abandoned ? 1 : 0;
  closed_ = error;
  timer_.reset();
  give_up(error, error.code == Errc::closed ? Errc::peer_left : Errc::peer_lost, "left the world");
  advance();
  gate_.forget_sessions();
  return dropped;
}

void Collectives::on_joined(const std::shared_ptr<Session>& session) {
  const auto post_read = [weak = weak_from_this(), loop = context_->loop.get(), self = this] {
    if (polled_here == self) return;
    // It only posts, because the slot's mutex is held.
    const auto alive = weak.lock();
    if (!alive || alive->read_posted_.exchange(true)) return;
    loop->post([alive] {
      alive->read_posted_ = false;
      alive->on_notes();
    });
  };
  const Lock lock(mutex_);
  if (closed_) return;
  session->listen_for_gate_notes(post_read);
  gate_.on_joined(session);
  advance();
}

void Collectives::on_parted(const Error& loss) {
  const Lock lock(mutex_);
  if (closed_) return;
  // A rank may exit as soon as it has finished a collective. What this rank needs to finish it too
  // is then waiting on the links, so read them before the loss breaks the gate.
  if (!queue_.empty()) poll_all(*gate_.snapshot(), *queue_.front());
  advance();
  gate_.on_parted(loss);
  advance();
}

void Collectives::advance() {
  gate_.read_notes();
  while (!queue_.empty()) {
    Op& op = *queue_.front();
    const auto before = std::pair(op.stage, gate_.state());
    step(op);
    if (op.ended()) {
      pop_first();
    } else if (before == std::pair(op.stage, gate_.state())) {
      return;
    }
  }
}

void Collectives::pop_first() {
  sleeping_ops_ -= queue_.front()->sleeping ? 1 : 0;
  queue_.pop_front();
}

void Collectives::step(Op& op) {
  if (op.stage == Op::Stage::running) return;
  if (op.forced_error) return fail(op);
  if (op.is_regroup()) {
    if (std::exchange(op.stage, Op::Stage::entered) == Op::Stage::queued) {
      gate_.regroup();
    } else if (gate_.state() != Gate::State::asking) {
      op.succeed();
    }
    return;
  }
  gate_.begin();
  try {
    if (gate_.state() == Gate::State::open) step_in_epoch(op);
  } catch (const Exception& error) {
    give_up_for(op, error.error());
  } catch (const std::exception& error) {
    give_up_for(op, {.code = Errc::resource_exhausted, .cause = printable(error.what())});
  }
  if (gate_.state() == Gate::State::broken && !op.ended()) fail(op);
}

void Collectives::step_in_epoch(Op& op) {
  using Stage = Op::Stage;
  if (op.stage == Stage::queued) return op.written ? wait_for_stream(op) : enter(op);
  if (op.stage == Stage::entered) {
    const std::optional<RouteOptions> common = gate_.passed();
    if (!common) return;
    if (common->inlined && op.plain) {
      gate_.finish_inline(*op.plain);
      return op.succeed();
    }
    if (common->inlined) {
      gate_.complete_inline(op.inlined->memory());
      op.inlined->write_back();
      return finish(op);
    }
    if (op.plain) op.call.emplace(op.plain->request(), rank_, size_);
    // One rank has nobody to run a group with.
    const std::optional<Route> host =
        size_ > 1 ? context_->communicator.host_group() : std::nullopt;
    return run(op, common->nccl && !gate_.nccl_cannot_connect() ? Route::nccl : host);
  }
  if (op.stage == Stage::ran && op.route) {
    op.stage = Stage::confirming;
    gate_.confirm();
    if (sleeping_ops_ != 0) gate_.unpark_links();
  } else if (op.stage == Stage::ran || (op.stage == Stage::confirming && gate_.confirmed())) {
    finish(op);
  }
}

// Nothing is offered, launched or timed while a kernel still writes the tensors.
void Collectives::wait_for_stream(Op& op) {
  op.stage = Op::Stage::awaiting_stream;
  if (!stream_waits_) stream_waits_ = std::make_shared<GpuJobQueue>();
  stream_waits_->post({std::move(op.written), Ref<Operation>(op),
                       [self = shared_from_this(), &op](const Error* failure) {
                         self->on_stream_ready(op, failure);
                       }});
}

void Collectives::on_stream_ready(Op& op, const Error* failure) {
  const Lock lock(mutex_);
  op.stage = Op::Stage::queued;
  if (failure != nullptr && !op.ended()) give_up_for(op, *failure);
  advance();
}

void Collectives::enter(Op& op) {
  const RouteOptions route_options = gate_.route_options_for(*op.call);
  if (route_options.inlined) op.inlined.emplace(*op.call, rank_, Device{}, context_->memory);
  op.stage = Op::Stage::entered;
  gate_.enter(*op.call, route_options, op.inlined ? &op.inlined->memory() : nullptr);
  if (sleeping_ops_ != 0) gate_.unpark_links();
}

void Collectives::run(Op& op, std::optional<Route> route) {
  std::shared_ptr<Group> group = gate_.group_on(route);
  if (!group) throw_error(Errc::peer_lost, "a rank is gone");
  op.route = route;
  op.inlined.reset();
  if (route) {
    const auto bytes = static_cast<std::int64_t>(largest_piece(op.call->sizes)) * size_;
    const Duration limit =
        context_->settings.transfer_timeout + time_to_connect + time_per_byte * bytes;
    op.stalls_at = later(Clock::now(), limit);
    op.stall = cat(to_string(*route), " did not finish it in ", limit);
    wake_at(op.stalls_at);
    // A group's control messages come over the links, which its worker does not poll.
    gate_.unpark_links();
  }
  op.stage = Op::Stage::running;
  // Only one of the two jobs runs, and it drops what they share.
  struct Shared {
    std::shared_ptr<void> counted;
    std::shared_ptr<Group> group;
  };
  const auto shared =
      std::make_shared<Shared>(Shared{Context::count_as_resource(context_), std::move(group)});
  run_on_worker_or(
      [self = shared_from_this(), op = Ref(op), shared] {
        self->on_ran(*op, self->run_in_group(*op, *shared->group));
        // Destroying the group can block, and must be over before `leave` ends.
        shared->group.reset();
        shared->counted.reset();
      },
      [self = shared_from_this(), op = Ref(op), shared] {
        self->on_ran(*op, no_thread_error());
        Context::retire(self->context_, std::move(shared->group));
        shared->counted.reset();
      });
}

std::optional<Error> Collectives::run_in_group(const Op& op, Group& group) const {
  bool in_group = false;
  try {
    const Staged staged(*op.call, rank_,
                        op.route == Route::nccl ? context_->communicator.device() : Device{},
                        context_->memory);
    in_group = true;
    group.run(staged.memory());
    in_group = false;
    staged.write_back();
    return {};
  } catch (const Exception& error) {
    return error.error();
  } catch (const std::exception& error) {
    return Error{.code = in_group ? Errc::peer_lost : Errc::resource_exhausted,
                 .cause = printable(error.what())};
  }
}

void Collectives::on_ran(Op& op, const std::optional<Error>& failure) {
  const Lock lock(mutex_);
  op.stage = failure ? Op::Stage::cut_off : Op::Stage::ran;
  if (failure && gate_.state() == Gate::State::open) {
    if (gate_.falls_back(op.route, failure->cause)) {
      op.stage = Op::Stage::entered;
      op.stalls_at = never;
    } else if (failure->code == Errc::peer_lost) {
      op.stall = failure->cause;
      op.stalls_at = Clock::now() + wait_for_real_cause;
      wake_at(op.stalls_at);
    } else {
      give_up_for(op, *failure);
    }
  }
  advance();
}

void Collectives::finish(Op& op) {
  gate_.finish(op.call->sizes, op.route);
  op.succeed();
}

void Collectives::fail(Op& op) {
  if (op.forced_error) return op.fail(*op.forced_error);
  auto [error, lost] = gate_.failure_of(op.name());
  // Before the op ends, since the program may then at once talk to the rank's replacement.
  if (lost && !op.abandoned) {
    lost->report_loss();
    op.reports_loss_of = std::move(lost);
  }
  op.fail(std::move(error));
}

}  // namespace manyworld::detail
