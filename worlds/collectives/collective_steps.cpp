// Takes one collective through its stages: the gate, and then its entries' payloads or a group.
#include <thread>

#include "collective/over_links.hpp"
#include "worlds/collectives/collectives.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;
using State = Gate::State;

/// The most that goes with, or comes with, the entries of one collective.
constexpr std::size_t max_inline_total = std::size_t{256} << 10U;
/// Gloo and NCCL report no progress, so a call gets this long per byte, and to connect, on top of
/// the transfer timeout.
constexpr Duration time_per_byte = 100ns;
constexpr Duration time_to_connect = 30s;
constexpr Duration wait_for_real_cause = 100ms;

std::size_t largest_piece(const GroupCall& call) {
  std::size_t largest = 0;
  for (const Bytes piece : call.inputs) largest = std::max(largest, piece.size());
  for (const Bytes piece : call.outputs) largest = std::max(largest, piece.size());
  return largest;
}

}  // namespace

void Collectives::step(Op& op) {
  using Stage = Op::Stage;
  if (op.stage == Stage::running) return;
  if (op.forced_error) return fail(op);
  if (!op.call) {
    if (std::exchange(op.stage, Stage::entered) == Stage::queued) {
      // The groups must go with their epoch, even if the next one opens at once.
      drop_groups();
      gate_.regroup(actions_);
    } else if (gate_.state() != State::asking) {
      op.succeed();
    }
    return;
  }
  gate_.begin(actions_);
  try {
    if (gate_.state() == State::open) step_in_epoch(op);
  } catch (const Exception& error) {
    fail_here(op, error.error());
  } catch (const std::exception& error) {
    fail_here(op, {.code = Errc::resource_exhausted, .cause = printable(error.what())});
  }
  if (gate_.state() == State::broken && !op.ended()) fail(op);
  send_notes();
}

void Collectives::step_in_epoch(Op& op) {
  using Stage = Op::Stage;
  if (op.stage == Stage::queued) return op.written ? wait_for_stream(op) : enter(op);
  if (op.stage == Stage::entered) {
    const std::optional<RouteOptions> route_options = gate_.passed();
    if (!route_options) return;
    if (route_options->inlined) return complete_inline(op);
    // One rank has nobody to run a group with.
    const std::optional<Route> host =
        size_ > 1 ? context_->communicator.host_group() : std::nullopt;
    return run(op, route_options->nccl ? Route::nccl : host);
  }
  if (op.stage == Stage::ran && op.route) {
    op.stage = Stage::confirming;
    gate_.confirm(actions_);
    if (sleeping_ops_ != 0) unpark_all(*sessions_);
  } else if (op.stage == Stage::ran || (op.stage == Stage::confirming && gate_.confirmed())) {
    finish(op);
  }
}

void Collectives::fail_here(const Op& op, const Error& failure) {
  const std::string what = cat(op.name(), " failed: ", failure.cause);
  give_up(context_->error(failure.code, -1, "the ", what), Errc::cancelled, "gave up: its " + what);
}

// Nothing is offered, launched or timed while a kernel still writes the tensors.
void Collectives::wait_for_stream(Op& op) {
  op.stage = Op::Stage::awaiting_stream;
  const auto resume = [self = shared_from_this(),
                       op = Ref(op)](const std::optional<Error>& failure) {
    self->handle([&] {
      op->stage = Op::Stage::queued;
      if (failure && !op->ended()) self->fail_here(*op, *failure);
    });
  };
  const auto wait = [resume, op = Ref(op), written = std::move(op.written)] {
    std::optional<Error> failure;
    try {
      for (const TimePoint start = Clock::now(); !op->ended() && !written->fired();) {
        const Duration waited = Clock::now() - start;
        if (waited > 50us) std::this_thread::sleep_for(std::min<Duration>(waited / 16, 500us));
      }
    } catch (const Exception& error) {
      failure = error.error();
    }
    resume(failure);
  };
  run_on_worker_or(wait, [resume] { resume(no_thread_error()); });
}

bool Collectives::nccl_can_run(const CollectiveCall& call) const {
  const Communicator& communicator = context_->communicator;
  return call.gpu != nullptr && size_ > 1 && call.all_on(communicator.device()) &&
         communicator.nccl_serves(call.sizes) &&
         std::ranges::all_of(*sessions_, [](const std::shared_ptr<Session>& session) {
           return !session || session->routes().nccl_possible;
         });
}

void Collectives::enter(Op& op) {
  const CollectiveCall& call = *op.call;
  const std::size_t largest = largest_piece(call.sizes);
  const RouteOptions route_options{.inlined = call.gpu == nullptr &&
                                              context_->communicator.inlines(largest) &&
                                              largest <= max_gate_payload_bytes &&
                                              largest * sessions_->size() <= max_inline_total,
                                   .nccl = nccl_can_run(call)};
  if (route_options.inlined) op.inlined.emplace(call, rank_, Device{}, context_->memory);

  shares_.assign(sessions_->size(), {});
  for (int rank = 0; rank < size_; ++rank) {
    const auto index = static_cast<std::size_t>(rank);
    if (route_options.inlined) shares_[index].payload = outgoing(op.inlined->memory(), rank);
    if (call.signature.kind != CollectiveKind::all_to_all) continue;
    shares_[index].sends = static_cast<std::uint64_t>(call.inputs[index].numel());
    shares_[index].expects = static_cast<std::uint64_t>(call.outputs[index].numel());
  }
  op.stage = Op::Stage::entered;
  gate_.enter(call.signature, route_options, shares_, actions_);
  // The payloads are the op's, and the op may end next.
  send_notes();
  if (sleeping_ops_ != 0) unpark_all(*sessions_);
}

void Collectives::complete_inline(Op& op) {
  const GroupCall& call = op.inlined->memory();
  payloads_.clear();
  for (int rank = 0; rank < size_; ++rank) {
    const ConstBytes payload = rank == rank_ ? outgoing(call, rank) : gate_.payload(rank);
    if (rank != rank_ && payload.size() != incoming(call, rank).size()) {
      throw_error(Errc::peer_lost, "rank ", rank, " broke the protocol of the collectives");
    }
    payloads_.push_back(payload.data());
  }
  complete_from(call, payloads_);
  op.inlined->write_back();
  finish(op);
}

std::shared_ptr<Group> Collectives::group_on(std::optional<Route> route) {
  if (const auto found = groups_.find(route); found != groups_.end()) return found->second;
  const std::uint64_t epoch = gate_.epoch();
  if (!route) return groups_[route] = make_link_group(sessions_, rank_, epoch, context_->memory);

  const Session* first = (*sessions_)[rank_ == 0 ? 1 : 0].get();
  const bool known = route == context_->communicator.host_group() ||
                     (route == Route::nccl && first != nullptr && first->routes().nccl_possible);
  if (!known) return nullptr;
  GroupSetup setup;
  setup.rank = rank_;
  setup.size = size_;
  setup.send_control = [weak = weak_from_this(), epoch, on = *route](int rank, ConstBytes bytes) {
    const auto self = weak.lock();
    if (!self) return;
    const Lock lock(self->mutex_);
    if (self->gate_.state() != State::open || self->gate_.epoch() != epoch) return;
    self->tell(rank,
               {.kind = GateNote::Kind::group, .epoch = epoch, .route = on, .payload = bytes});
  };
  if (first != nullptr) setup.local_host = first->identity().local_host;
  setup.timeout = context_->settings.timeout;
  return groups_[route] = context_->communicator.open_group(*route, std::move(setup));
}

void Collectives::run(Op& op, std::optional<Route> route) {
  std::shared_ptr<Group> group = group_on(route);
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
    // A group's notes come over the links, which its worker does not poll.
    unpark_all(*sessions_);
  }
  op.stage = Op::Stage::running;
  ++context_->resources;
  // The two jobs share it, so that whichever runs can let go of it for both.
  const auto shared_group = std::make_shared<std::shared_ptr<Group>>(std::move(group));
  run_on_worker_or(
      [self = shared_from_this(), op = Ref(op), shared_group] {
        self->on_ran(*op, self->run_in_group(*op, **shared_group));
        // Before the world counts as left. It can block.
        shared_group->reset();
        self->context_->count_returned_resource();
      },
      [self = shared_from_this(), op = Ref(op), shared_group] {
        self->on_ran(*op, no_thread_error());
        Context::retire(self->context_, std::move(*shared_group));
        self->context_->count_returned_resource();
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
  handle([&] {
    op.stage = failure ? Op::Stage::cut_off : Op::Stage::ran;
    if (!failure || gate_.state() != State::open) return;
    if (failure->code != Errc::peer_lost) return fail_here(op, *failure);
    op.stall = failure->cause;
    op.stalls_at = Clock::now() + wait_for_real_cause;
    wake_at(op.stalls_at);
  });
}

void Collectives::finish(Op& op) {
  const GroupCall& sizes = op.call->sizes;
  for (const std::shared_ptr<Session>& session : *sessions_) {
    if (!session) continue;
    session->count_collective_bytes(
        op.route.value_or(session->routes().link),
        {outgoing(sizes, session->rank()).size(), incoming(sizes, session->rank()).size()});
  }
  gate_.finish(actions_);
  op.succeed();
}

}  // namespace manyworld::detail
