// Family: an original world and those that are shrunk from it.
#include "worlds/shrink/family.hpp"

#include "core/access.hpp"
#include "worlds/membership/world.hpp"

namespace manyworld::detail {
namespace {

/// How long a shrink waits for ranks to come back. A member that wakes from a freeze has lost
/// everybody, and needs a moment to hear that it was left out.
constexpr Duration patience_for_ranks = std::chrono::seconds(2);

int original_rank(const Branch& branch, int rank) {
  return branch.original_ranks[static_cast<std::size_t>(rank)];
}

std::shared_ptr<Session>& session_in(Branch& branch, int original) {
  return branch.sessions[static_cast<std::size_t>(original)];
}

bool has_all_sessions(const Branch& branch) {
  const auto count = std::ranges::count_if(branch.sessions, [](const auto& s) { return !!s; });
  return count + 1 == std::ssize(branch.original_ranks);
}

std::vector<int> ranks_in(const Branch& parent, const Branch& child) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(parent.original_ranks); ++rank) {
    if (child.lineup->ranks.has(original_rank(parent, rank))) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

Family::Family(const WorldOptions& options, std::uint64_t incarnation)
    : name_(options.name),
      rank_(options.rank),
      size_(options.size),
      agreement_(rank_, size_, incarnation) {}

std::shared_ptr<Branch> Family::found(const WorldOptions& options, std::uint64_t incarnation) {
  const auto family = std::make_shared<Family>(options, incarnation);
  auto branch = family->make_branch(nullptr);
  family->original_ = branch;
  return branch;
}

std::shared_ptr<Branch> Family::make_branch(SharedLineup lineup) {
  auto branch = std::make_shared<Branch>(Branch{shared_from_this(), std::move(lineup)});
  for (int rank = 0; rank < size_; ++rank) {
    if (!branch->lineup || branch->lineup->ranks.has(rank)) branch->original_ranks.push_back(rank);
  }
  branch->sessions.resize(static_cast<std::size_t>(size_));
  return branch;
}

Work<World> Family::shrink(const std::shared_ptr<Branch>& branch, const ShrinkOptions& options) {
  const Context& context = *branch->context;
  Result<ShrinkTerms> terms = errors_of(*branch).check(options);
  if (!terms) return failed_work<World>(std::move(terms).error(), context.callbacks);
  auto& op = *new Op(*branch);
  Work<World> work(&op);
  const Lock calls(calls_);
  review();
  std::shared_ptr<Branch> joined;
  {
    const Lock lock(mutex_);
    if (branch->closed) {
      op.fail(*branch->closed);
    } else if (call_ || branch == candidate_) {
      op.fail(context.error(Errc::invalid_argument, -1,
                            "cannot shrink: this member's last shrink has not ended"));
    }
    if (op.ended()) return work;
    joined = joined_;
  }
  for (const Branch* each : {branch.get(), joined.get()}) {
    if (const auto world = each != nullptr ? each->world.lock() : nullptr)
      world->halt_collectives();
  }
  {
    const Lock lock(mutex_);
    begin_call(branch, op, std::move(terms).value(), options.timeout);
  }
  review();
  return work;
}

void Family::begin_call(const std::shared_ptr<Branch>& branch, Op& op, ShrinkTerms terms,
                        std::optional<Duration> timeout) {
  if (branch->closed) return op.fail(*branch->closed);
  RankSet world(size_);
  RankSet reachable(size_);
  for (const int rank : branch->original_ranks) {
    world.add(rank);
    if (rank == rank_ || session_in(*branch, rank)) reachable.add(rank);
  }
  auto call =
      std::make_unique<Call>(Call{Ref(op), branch, terms, timeout, deadline_after(timeout)});
  call->timer = std::make_unique<Timer>(*branch->context->loop,
                                        weakly(weak_from_this(), &Family::on_review_due));
  call_ = std::move(call);
  agreement_.call(std::move(terms), std::move(world), std::move(reachable));
  // Nobody polls for the others' notes.
  unpark_all(branch->sessions);
}

Work<void> Family::regroup(const Branch& branch, const std::function<Work<void>()>& ask_gate) {
  const Lock calls(calls_);
  review();
  {
    const Lock lock(mutex_);
    if (!branch.closed) {
      fail_call(branch.context->error(Errc::cancelled, -1, "regroup() ended the shrink"));
      if (!branch.lineup) agreement_.regroup();
    }
  }
  review();
  return ask_gate();
}

void Family::cancel(const Op& op) {
  const Lock calls(calls_);
  {
    const Lock lock(mutex_);
    if (!call_ || call_->op.get() != &op) return;
    fail_call(call_->branch->context->error(Errc::cancelled, -1, "the shrink was cancelled"));
  }
  review();
}

std::vector<int> Family::parent_ranks(const Branch& branch) {
  const Lock lock(mutex_);
  return branch.parent_ranks;
}

void Family::on_joined(Branch& branch, const std::shared_ptr<Session>& session) {
  const Lock lock(mutex_);
  if (branch.closed) return;
  const int rank = original_rank(branch, session->rank());
  session_in(branch, rank) = session;
  if (branch.lineup) {
    agreement_.on_linked(rank);
    if (has_all_sessions(branch)) agreement_.on_formed(*branch.lineup);
  } else {
    agreement_.on_met(rank, session->identity().incarnation);
  }
  if (call_ && call_->branch.get() == &branch) agreement_.on_reachable(rank, true);
  after_input();
}

void Family::on_parted(Branch& branch, int rank) {
  const Lock lock(mutex_);
  session_in(branch, original_rank(branch, rank)).reset();
  if (!call_ || call_->branch.get() != &branch) return;
  agreement_.on_reachable(original_rank(branch, rank), false);
  after_input();
}

bool Family::on_note(const Branch& branch, int rank, ConstBytes bytes) {
  SharedShrinkNote note = decode_shrink_note(bytes, size_);
  if (!note) return false;
  const Lock lock(mutex_);
  agreement_.on_note(original_rank(branch, rank), std::move(note));
  after_input();
  return true;
}

void Family::on_epoch(const Branch& branch) {
  if (branch.lineup) return;
  const Lock lock(mutex_);
  agreement_.on_epoch();
  after_input();
}

void Family::on_closing(Branch& branch, const Error& error) {
  const Lock lock(mutex_);
  branch.closed = error;
  const bool is_candidate = &branch == candidate_.get();
  if (is_candidate || (call_ && call_->branch.get() == &branch)) fail_call(error);
  const auto is_open = [](const auto& each) { return each && !each->closed; };
  if (is_candidate || !(is_open(original_.lock()) || is_open(joined_))) agreement_.withdraw();
  after_input();
  std::ranges::fill(branch.sessions, nullptr);
}

void Family::fail_call(Error error) {
  if (!call_ || call_->failure || agreement_.outcome() != Agreement::Outcome::pending) return;
  error.world = call_->branch->context->name();
  call_->failure = std::move(error);
  agreement_.give_up();
}

void Family::after_input() {
  send_notes();
  // A candidate may still be in the making, but only while there is a call.
  const Branch* any = call_ ? call_->branch.get() : (joined_ ? joined_ : candidate_).get();
  if (any == nullptr || std::exchange(review_posted_, true)) return;
  any->context->loop->post([self = shared_from_this()] { self->on_review_due(); });
}

void Family::send_notes() {
  const std::array branches{original_.lock(), joined_, candidate_};
  ByteWriter encoded;
  agreement_.send_notes([&](int rank, const SharedShrinkNote& note) {
    if (encoded.size() == 0) encode_shrink_note(encoded, *note, size_);
    for (const std::shared_ptr<Branch>& branch : branches) {
      Session* session = branch ? session_in(*branch, rank).get() : nullptr;
      if (session == nullptr) continue;
      session->send_gate_note({.kind = GateNote::Kind::shrink, .payload = encoded.bytes()});
    }
  });
}

void Family::on_review_due() {
  const Lock calls(calls_);
  review();
}

void Family::review() {
  Chores chores;
  {
    const Lock lock(mutex_);
    review_posted_ = false;
    check_limits();
    // Before a world is dropped, since it may have the only sessions.
    send_notes();
    plan_worlds(chores);
    plan_outcome(chores);
  }
  for (auto& [branch, error] : chores.to_close) {
    if (const auto world = branch->world.lock()) world->retire(std::move(error));
  }
  if (chores.to_open) open(chores);
  if (chores.op.get() == nullptr) return;
  chores.failure ? chores.op->fail(std::move(*chores.failure)) : chores.op->succeed();
}

void Family::check_limits() {
  if (!call_ || call_->failure || agreement_.outcome() != Agreement::Outcome::pending) return;
  Call& call = *call_;
  const TimePoint now = Clock::now();
  const bool too_few = agreement_.short_of_ranks();
  call.patience_ends = too_few ? std::min(call.patience_ends, now + patience_for_ranks) : never;
  const TimePoint due = std::min(call.deadline, call.patience_ends);
  if (due > now) return call.timer->arm(due);
  const ShrinkErrors errors = errors_of(*call.branch);
  fail_call(too_few ? errors.too_few(agreement_, call.terms)
                    : errors.timed_out(agreement_, call.timeout.value_or(Duration())));
}

void Family::plan_worlds(Chores& chores) {
  const auto close = [&](std::shared_ptr<Branch>& branch,
                         std::string_view why) MW_REQUIRES(mutex_) {
    const std::shared_ptr<Branch> closing = std::exchange(branch, nullptr);
    if (!closing || closing->closed || !closing->context) return;
    chores.to_close.emplace_back(closing, agreement_.is_left_out()
                                              ? errors_of(*closing).left_out(agreement_)
                                              : closing->context->error(Errc::closed, -1, why));
  };
  if (call_ && candidate_ && candidate_->lineup == agreement_.joined()) {
    close(joined_, "it has been shrunk; use the world that shrink() gave");
    joined_ = std::exchange(candidate_, nullptr);
    joined_->parent_ranks = ranks_in(*call_->branch, *joined_);
    if (agreement_.outcome() == Agreement::Outcome::settled) {
      call_->op->value = Access::handle<World>(joined_->world.lock());
    }
  }
  if (joined_ && (joined_->closed || joined_->lineup != agreement_.joined())) {
    close(joined_, "regroup() was called in the original world");
  }
  if (candidate_ && candidate_->lineup != agreement_.candidate()) {
    close(candidate_, "the shrink that it was made for has moved on");
  }
  if (candidate_ || !agreement_.candidate() || !call_) return;
  chores.to_open = candidate_ = make_branch(agreement_.candidate());
  chores.parent = call_->branch;
  // Higher ranks dial lower ones, so this member has already dialled the new host once.
  if (const auto& session = session_in(*call_->branch, candidate_->original_ranks.front())) {
    chores.host_address = session->identity().address;
  }
}

void Family::plan_outcome(Chores& chores) {
  using Outcome = Agreement::Outcome;
  if (!call_ || (!call_->failure && agreement_.outcome() == Outcome::pending)) return;
  const std::unique_ptr<Call> call = std::exchange(call_, nullptr);
  const ShrinkErrors errors = errors_of(*call->branch);
  chores.op = call->op;
  if (call->failure) {
    chores.failure = std::move(call->failure);
  } else if (agreement_.outcome() == Outcome::mismatch) {
    chores.failure = errors.mismatch(agreement_, call->terms);
  } else if (agreement_.outcome() == Outcome::left_out || agreement_.is_left_out()) {
    chores.failure = errors.left_out(agreement_);
  } else if (!call->op->value) {
    chores.failure = call->branch->context->error(Errc::closed, -1, "the new world has closed");
  }
}

void Family::open(const Chores& chores) {
  const std::shared_ptr<Branch>& branch = chores.to_open;
  std::optional<Error> failure;
  try {
    const auto parent = chores.parent->world.lock();
    if (!parent) throw_error(Errc::closed, "the world has closed");
    const auto& ranks = branch->original_ranks;
    const auto rank = static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin());
    parent->open_shrunk(branch, name_, rank, chores.host_address);
  } catch (const Exception& error) {
    failure = error.error();
  } catch (const std::exception& error) {
    failure = {.code = Errc::resource_exhausted, .cause = printable(error.what())};
  }
  const Lock lock(mutex_);
  if (failure) {
    branch->closed = failure;
    fail_call(std::move(*failure));
    agreement_.withdraw();
  } else {
    agreement_.on_opened(*branch->lineup);
    if (has_all_sessions(*branch)) agreement_.on_formed(*branch->lineup);
  }
  after_input();
}

}  // namespace manyworld::detail
