// GateDriver: connects a world's Gate to its sessions, and owns the groups of the open epoch.
#include "worlds/collectives/gate_driver.hpp"

#include "collective/over_links.hpp"
#include "core/access.hpp"
#include "worlds/shrink/family.hpp"

namespace manyworld::detail {
namespace {

/// The most that goes with, or comes with, the entries of one collective.
constexpr std::size_t max_inline_total = std::size_t{256} << 10U;

}  // namespace

GateDriver::GateDriver(std::shared_ptr<Context> context, std::uint64_t incarnation,
                       std::shared_ptr<Branch> branch, MakeGroupSender make_group_sender)
    : context_(std::move(context)),
      branch_(std::move(branch)),
      rank_(context_->settings.options.rank),
      size_(context_->settings.options.size),
      max_inlined_bytes_(std::min({context_->communicator.inline_limit(), max_gate_payload_bytes,
                                   max_inline_total / static_cast<std::size_t>(size_)})),
      make_group_sender_(std::move(make_group_sender)),
      gate_(rank_, size_, incarnation),
      sessions_(std::make_shared<SessionsByRank>(static_cast<std::size_t>(size_))),
      brought_at_once_(sessions_->size()),
      payloads_(sessions_->size()) {}

void GateDriver::on_joined(const std::shared_ptr<Session>& session) {
  replace_session(session->rank(), session);
  branch_->family->on_joined(*branch_, session);
  gate_.on_joined(session->rank(), session->identity().incarnation, actions_);
  carry_out_actions();
}

void GateDriver::on_parted(const Error& loss) {
  const Errc code = loss.code == Errc::peer_left ? loss.code : Errc::peer_lost;
  gate_.on_parted(loss.rank, {code, loss.rank, loss.cause}, actions_);
  find_blamed_session();
  replace_session(loss.rank, nullptr);
  carry_out_actions();
  branch_->family->on_parted(*branch_, loss.rank);
}

void GateDriver::forget_sessions() {
  sessions_ = std::make_shared<SessionsByRank>(sessions_->size());
  blamed_.reset();
}

void GateDriver::replace_session(int rank, std::shared_ptr<Session> session) {
  auto sessions = std::make_shared<SessionsByRank>(*sessions_);
  (*sessions)[static_cast<std::size_t>(rank)] = std::move(session);
  sessions_ = std::move(sessions);
  nccl_cannot_connect_ = false;
}

void GateDriver::read_notes() {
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
  carry_out_actions();
}

bool GateDriver::on_note(int rank, ConstBytes bytes) {
  const std::optional<GateNote> note = decode_gate_note(bytes, size_);
  if (!note) return false;
  if (note->kind == GateNote::Kind::shrink) {
    return branch_->family->on_note(*branch_, rank, note->payload);
  }
  if (note->kind != GateNote::Kind::group) return gate_.on_note(rank, *note, actions_);
  if (gate_.state() != Gate::State::open || note->epoch != gate_.epoch()) return true;
  const std::shared_ptr<Group> group = group_on(note->route);
  ByteReader in(note->payload);
  return group && group->on_control(rank, in) && in.ok();
}

void GateDriver::send_group_control(std::uint64_t epoch, Route route, int rank,
                                    ConstBytes bytes) const {
  if (gate_.state() != Gate::State::open || gate_.epoch() != epoch) return;
  send_note(rank,
            {.kind = GateNote::Kind::group, .epoch = epoch, .route = route, .payload = bytes});
}

void GateDriver::send_note(int rank, const GateNote& note) const {
  Session* session = (*sessions_)[static_cast<std::size_t>(rank)].get();
  if (session != nullptr) session->send_gate_note(note);
}

void GateDriver::carry_out_actions() {
  // A member that is not the host may have lost a session since it asked.
  if (std::exchange(reported_epoch_, gate_.epoch()) != gate_.epoch() &&
      (rank_ == 0 || gate_.state() == Gate::State::open)) {
    branch_->family->on_epoch(*branch_);
  }
  for (const Gate::Action& action : actions_) send_note(action.to_rank, action.note);
  actions_.clear();
  if (gate_.state() != Gate::State::open) drop_groups();
  find_blamed_session();
}

void GateDriver::begin() {
  if (gate_.state() != Gate::State::fresh) return;
  gate_.begin(actions_);
  carry_out_actions();
}

void GateDriver::regroup() {
  // The groups must go with their epoch, even if the next one opens at once.
  drop_groups();
  gate_.regroup(actions_);
  carry_out_actions();
}

void GateDriver::stop(Cause cause) {
  gate_.stop(std::move(cause), actions_);
  carry_out_actions();
}

void GateDriver::confirm() {
  gate_.confirm(actions_);
  carry_out_actions();
}

RouteOptions GateDriver::route_options_for(const CollectiveCall& call) const {
  const Communicator& communicator = context_->communicator;
  if (call.gpu == nullptr) return {.inlined = largest_piece(call.sizes) <= max_inlined_bytes_};
  const auto allows_nccl = [](const std::shared_ptr<Session>& session) {
    return !session || session->routes().nccl_possible;
  };
  return {.nccl = size_ > 1 && !nccl_cannot_connect_ && call.all_on(communicator.device()) &&
                  communicator.nccl_serves(call.sizes) &&
                  std::ranges::all_of(*sessions_, allows_nccl)};
}

void GateDriver::enter(const CollectiveCall& call, RouteOptions route_options,
                       const GroupCall* inlined) {
  ++entered_;
  shares_.assign(sessions_->size(), {});
  for (int rank = 0; rank < size_; ++rank) {
    const auto index = static_cast<std::size_t>(rank);
    if (inlined != nullptr) shares_[index].payload = outgoing(*inlined, rank);
    if (call.signature.kind != CollectiveKind::all_to_all) continue;
    shares_[index].sends = static_cast<std::uint64_t>(call.inputs[index].numel());
    shares_[index].expects = static_cast<std::uint64_t>(call.outputs[index].numel());
  }
  gate_.enter(call.signature, route_options, shares_, actions_);
  carry_out_actions();
}

const std::byte* GateDriver::checked_payload(int rank, std::size_t bytes) const {
  const ConstBytes payload = gate_.payload(rank);
  if (payload.size() != bytes) {
    throw_error(Errc::peer_lost, "rank ", rank, " broke the protocol of the collectives");
  }
  return payload.data();
}

void GateDriver::complete_inline(const GroupCall& memory) {
  for (int rank = 0; rank < size_; ++rank) {
    payloads_[static_cast<std::size_t>(rank)] =
        rank == rank_ ? outgoing(memory, rank).data()
                      : checked_payload(rank, incoming(memory, rank).size());
  }
  complete_from(memory, payloads_);
}

void GateDriver::finish(const GroupCall& sizes, std::optional<Route> route) {
  for (const std::shared_ptr<Session>& session : *sessions_) {
    if (!session || (!route && was_brought_at_once(session->rank()))) continue;
    session->count_collective_bytes(
        route.value_or(session->routes().link),
        {outgoing(sizes, session->rank()).size(), incoming(sizes, session->rank()).size()});
  }
  gate_.finish(actions_);
  carry_out_actions();
}

void GateDriver::enter_at_once(const PlainCall& call) {
  const EntryFrame frame = gate_.entry_frame(call.signature());
  for (const std::shared_ptr<Session>& session : *sessions_) {
    if (session) session->send_entry(frame, call.outgoing(session->rank()));
  }
  ++entered_;
  gate_.enter_at_once(call.signature());
}

GateDriver::Entries GateDriver::receive_at_once(const PlainCall& call) {
  const EntryFrame frame = gate_.entry_frame(call.signature());
  Entries entries = Entries::all_the_same;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_ || was_brought_at_once(rank)) continue;
    if (gate_.has_entered(rank)) {
      if (entries == Entries::all_the_same) entries = Entries::all_in;
      continue;
    }
    Session* session = (*sessions_)[static_cast<std::size_t>(rank)].get();
    if (session == nullptr) return Entries::not_possible;
    const ShortCut outcome = session->receive_entry_at_once(
        frame, gate_.room_for_payload(rank, call.incoming_bytes(rank)), call.outgoing(rank).size());
    if (outcome == ShortCut::not_possible) return Entries::not_possible;
    if (outcome == ShortCut::link_empty) {
      entries = Entries::awaited;
      continue;
    }
    gate_.on_same_entry(rank);
    brought_at_once_[static_cast<std::size_t>(rank)] = entered_;
  }
  return entries;
}

void GateDriver::finish_inline(const PlainCall& call) {
  for (int rank = 0; rank < size_; ++rank) {
    payloads_[static_cast<std::size_t>(rank)] =
        rank == rank_ ? call.outgoing(rank).data()
                      : checked_payload(rank, call.incoming_bytes(rank));
  }
  call.complete(payloads_);
  for (const std::shared_ptr<Session>& session : *sessions_) {
    if (!session || was_brought_at_once(session->rank())) continue;
    session->count_collective_bytes(session->routes().link, {call.outgoing(session->rank()).size(),
                                                             call.incoming_bytes(session->rank())});
  }
  gate_.finish(actions_);
  if (gate_.state() != Gate::State::open) carry_out_actions();
}

std::shared_ptr<Group> GateDriver::group_on(std::optional<Route> route) {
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
  setup.send_control = make_group_sender_(epoch, *route);
  for (const std::shared_ptr<Session>& session : *sessions_) {
    setup.local_hosts.push_back(session ? session->identity().local_host : "");
  }
  setup.timeout = context_->settings.timeout;
  setup.on_trial = context_->settings.options.backend == Backend::automatic;
  return groups_[route] = context_->communicator.open_group(*route, std::move(setup));
}

bool GateDriver::falls_back(std::optional<Route> route, std::string_view why) {
  const auto found = groups_.find(route);
  if (found == groups_.end() || !found->second->failed_its_trial()) return false;
  nccl_cannot_connect_ = true;
  context_->write_log(LogLevel::warning, "collectives of GPU tensors are staged through host ",
                      "memory until a rank comes or goes, since NCCL cannot connect: ", why);
  return true;
}

Duration GateDriver::take_paused_time(std::optional<Route> route) {
  const auto found = groups_.find(route);
  return found != groups_.end() ? found->second->take_paused_time() : Duration{};
}

void GateDriver::drop_groups() {
  while (!groups_.empty()) {
    auto entry = groups_.extract(groups_.begin());
    entry.mapped()->abort();
    // The group that runs over the links has no threads to wait for.
    const auto retire = entry.key() ? Context::retire : Context::retire_in_turn;
    retire(context_, std::move(entry.mapped()));
  }
}

void GateDriver::find_blamed_session() {
  if (std::exchange(blame_epoch_, gate_.epoch()) != gate_.epoch()) {
    blame_found_ = false;
    blamed_.reset();
  }
  if (gate_.state() != Gate::State::broken || std::exchange(blame_found_, true)) return;
  const Cause& cause = gate_.cause();
  const bool loss = cause.code == Errc::peer_lost || cause.code == Errc::peer_left;
  if (loss && cause.rank >= 0) blamed_ = (*sessions_)[static_cast<std::size_t>(cause.rank)];
}

GateDriver::Failure GateDriver::failure_of(std::string_view collective) const {
  const Cause& cause = gate_.cause();
  const bool first_hand = cause.witness == rank_ || cause.witness == cause.rank;
  Error error = context_->error(cause.code, cause.rank, "the ", collective, " failed: ", cause.text,
                                first_hand ? "" : cat(", says rank ", cause.witness),
                                "; collectives fail until regroup()");
  if (!blamed_ || blamed_->rank() != cause.rank) return {std::move(error), nullptr};
  error.peer = Access::handle<Peer>(blamed_);
  return {std::move(error), blamed_};
}

int GateDriver::first_awaited() const {
  const std::vector<int> ranks = gate_.awaited();
  return ranks.empty() ? -1 : ranks.front();
}

std::string GateDriver::describe_wait() const {
  constexpr std::size_t max_named = 16;
  const std::vector<int> ranks = gate_.awaited();
  if (ranks.empty()) {
    return gate_.state() == Gate::State::asking
               ? ", waiting for every rank to call regroup() or its first collective"
               : "";
  }
  std::string text = ranks.size() == 1 ? ", waiting for rank " : ", waiting for ranks ";
  for (std::size_t i = 0; i < std::min(ranks.size(), max_named); ++i) {
    text += cat(i == 0 ? "" : ", ", ranks[i]);
  }
  return ranks.size() > max_named ? cat(text, " and ", ranks.size() - max_named, " more") : text;
}

std::string GateDriver::obstacle() const {
  if (gate_.state() == Gate::State::broken) return gate_.cause().text + "; call regroup()";
  return gate_.state() == Gate::State::asking ? "no epoch is open" + describe_wait() : "";
}

}  // namespace manyworld::detail
