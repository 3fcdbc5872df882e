// Receiver: the receiving half of a session.
//
// Delivering a message frees it, and matching one can deliver it. So no walk over the messages
// matches anything: a message that goes back to the queue is only queued, and the input that put it
// there calls `revisit` last.
#include "protocol/receiver.hpp"

#include <algorithm>

#include "core/recycling.hpp"

namespace manyworld::detail {
namespace {

using Stage = IncomingMessage::Stage;
using Task = PlacementJob::Task;

/// Up to this size the protocol allocates and copies a host payload itself.
constexpr std::size_t max_small_payload = (std::size_t{128} << 10U) - 1;

IncomingMessage& message_of(Arrival& arrival) noexcept {
  return static_cast<IncomingMessage&>(arrival);
}

}  // namespace

Receiver::~Receiver() {
  while (Arrival* arrival = matcher_.queued().first()) {
    matcher_.remove_queued(*arrival);
    spares_.push_back(*arrival);
  }
  trim();
}

void Receiver::trim() noexcept {
  spare_tensor_.forget();
  while (Arrival* arrival = spares_.pop_front()) delete &message_of(*arrival);
}

IncomingMessage& Receiver::new_message() {
  return spares_.empty() ? *new IncomingMessage : message_of(*spares_.pop_front());
}

void Receiver::recycle(IncomingMessage& message) noexcept {
  constexpr std::size_t max_spares = recycling_enabled ? 64 : 0;
  constexpr std::size_t max_spare_cost = std::size_t{128} << 10U;
  if (spares_.size() == max_spares || message.cost > max_spare_cost ||
      state_.phase == SessionState::Phase::ended) {
    delete &message;
    return;
  }
  message.reset();
  spares_.insert_before(spares_.first(), message);
}

IncomingMessage* Receiver::find(std::uint64_t sequence) const {
  return static_cast<IncomingMessage*>(matcher_.find(sequence));
}

IncomingMessage* Receiver::successor_of(const IncomingMessage& message) const {
  return static_cast<IncomingMessage*>(matcher_.successor(message));
}

IncomingMessage* Receiver::matched_with(const ReceiveRequest& request) const {
  return static_cast<IncomingMessage*>(matcher_.matched_with(request));
}

Device Receiver::side_of(const IncomingMessage& message) const {
  return message.route == state_.routes.gpu ? state_.options.device : Device{};
}

// ---- The program's receives

void Receiver::post(ReceiveRequest& request) {
  if (Arrival* arrival = matcher_.first_queued_for(request.tag)) {
    if (try_match(message_of(*arrival), request)) advance(message_of(*arrival));
    return revisit();
  }
  if (state_.phase == SessionState::Phase::ended) return state_.fail_with_loss(request);
  if (has_room()) {
    window_.announce(request);
    return matcher_.wait(request);
  }
  state_.fail(request, state_.error(Errc::queue_full, state_.options.max_pending_receives,
                                    " receives from rank ", state_.rank,
                                    " are pending; wait for some, or raise max_pending_receives"));
}

void Receiver::cancel(ReceiveRequest& request, Errc why) {
  if (request.matched) return;
  matcher_.stop_waiting(request);
  state_.fail(request, state_.unmatched_error(why, "receive from", request.tag));
}

TimePoint Receiver::expire(TimePoint now) {
  TimePoint next = never;
  matcher_.waiting().for_each([&](Receive& receive) {
    auto& request = static_cast<ReceiveRequest&>(receive);
    if (request.deadline <= now) return cancel(request, Errc::timeout);
    next = std::min(next, request.deadline);
  });
  return next;
}

void Receiver::withdraw(ReceiveRequest& request) {
  if (!request.matched) return cancel(request, Errc::cancelled);
  request.returns_message = true;
  IncomingMessage* own = matched_with(request);
  if (own == nullptr || refusing_) return;

  // Later receives of its tag each move up by one message, so that they get them in order.
  while (IncomingMessage* next = successor_of(*own)) {
    if (next->request()->into) break;
    Matcher::swap_receives(*own, *next);
    revisit_later(*own);
    own = next;
  }
  // A `recv_into` cannot move up, and must not finish before the message ahead of it is whole. In
  // that case the message stays matched for now, and `deliver` returns it to the queue.
  if (successor_of(*own) == nullptr) {
    unmatch(*own, state_.error(Errc::cancelled, "the receive was dropped"));
    count_as_prefetched(*own, own->offer != 0 && !own->pushed);
  }
  revisit_later(*own);
  revisit();
}

BufferUse Receiver::buffer_use(const ReceiveRequest& request) const {
  const IncomingMessage* message = matched_with(request);
  // With no message, the session has ended and a thread or a channel has yet to let go.
  if (message == nullptr || message->stage == Stage::copying) return BufferUse::busy;
  if (!message->in_place) return BufferUse::none;
  const bool on_link = message->stage == Stage::moving && message->route == state_.routes.link;
  return message->whole || on_link ? BufferUse::movable : BufferUse::busy;
}

void Receiver::withdraw_into(ReceiveRequest& request, std::vector<Tensor> copies) {
  IncomingMessage* message = matched_with(request);
  if (message == nullptr) return;  // The session has ended meanwhile.
  if (std::exchange(message->in_place, false)) {
    message->tensors = std::move(copies);
    message->made_by = nullptr;
  }
  request.into = false;
  request.message.tensors.clear();
  withdraw(request);
}

void Receiver::put_back(Message&& message, const Provenance& provenance) {
  requeue(std::move(message), provenance);
  revisit();
}

std::vector<TensorSpec> Receiver::specs_of(const ReceiveRequest& request) const {
  const IncomingMessage* message = matched_with(request);
  if (message == nullptr) return {};
  return {message->description.specs.begin(), message->description.specs.end()};
}

void Receiver::put_back_copies(Message&& message, Provenance provenance,
                               std::vector<TensorSpec> specs) {
  provenance.made_by = nullptr;
  requeue(std::move(message), provenance);
  if (IncomingMessage* queued = find(provenance.sequence)) {
    queued->description.specs = SpecList(std::move(specs));
  }
  revisit();
}

std::size_t Receiver::discard(Tag tag) {
  std::size_t count = 0;
  for (Arrival* next = matcher_.first_queued_for(tag); next != nullptr; ++count) {
    throw_away(message_of(*std::exchange(next, matcher_.next_queued(*next))), FrameType::done);
  }
  return count;
}

bool Receiver::prepare_message_for_inbox() {
  auto* oldest = static_cast<IncomingMessage*>(matcher_.queued().first());
  return oldest != nullptr && oldest->stage == Stage::landed && matcher_.in_turn(*oldest) &&
         !start_copy_if_needed(*oldest, state_.options.allocator);
}

void Receiver::take_for_inbox(Message& message, Provenance& provenance) {
  IncomingMessage& oldest = message_of(*matcher_.queued().first());
  unqueue(oldest);
  matcher_.remove_queued(oldest);
  oldest.move_to(message, provenance);
  recycle(oldest);
}

// ---- The peer's frames

bool Receiver::on_frame(const FrameHeader& header, ByteReader& body, TimePoint timed_from) {
  if (starts_message(header.type)) return on_header(header, body, timed_from);
  if (header.type == FrameType::starved) {
    window_.on_starved();
    return true;
  }
  const auto value = body.get<std::uint64_t>();
  if (header.type == FrameType::data) return on_data(value, header.payload_bytes);
  if (header.type == FrameType::returned) {
    state_.effects.raise(Effects::Signal::prefetch_changed);
    return matcher_.take_back(value);
  }
  if (header.type == FrameType::wanted) {
    next_uses_want_ = value;
  } else {
    on_withdraw(value);
  }
  return true;
}

bool Receiver::on_data(std::uint64_t offer, std::size_t bytes) {
  const auto found = accepted_.find(offer);
  if (found == accepted_.end() || found->second->route != state_.routes.link) return false;
  IncomingMessage& message = *found->second;
  const std::size_t passed = message.cursor.passed();
  if (bytes == 0 || bytes > message.description.payload_bytes - passed) return false;
  if (message.pushed && passed == 0) place_at_once(message);
  filling_ = &message;
  payload_left_ = bytes;
  return true;
}

bool Receiver::on_header(const FrameHeader& header, ByteReader& body, TimePoint timed_from) {
  IncomingMessage& message = new_message();
  bool valid = false;
  try {
    valid = decode_header(message, header, body);
  } catch (const std::bad_alloc&) {
    recycle(message);
    throw;
  }
  if (!valid || !matcher_.arrive(message, std::exchange(next_uses_want_, 0))) {
    recycle(message);
    return false;
  }
  message.timed_from = timed_from;
  if (header.type == FrameType::offer) {
    on_offer(message);
  } else if (message.pushed) {
    on_pushed(message);
  } else {
    on_inlined(message);
  }
  return true;
}

bool Receiver::decode_header(IncomingMessage& message, const FrameHeader& header,
                             ByteReader& body) {
  const PayloadRoutes& routes = state_.routes;
  const bool offered = header.type != FrameType::message;
  message.route = routes.link;
  if (offered) {
    message.offer = body.get<std::uint64_t>();
    message.route = body.get<Route>();
    if (message.offer <= std::exchange(last_offer_, message.offer) ||
        (message.route != routes.host && message.route != routes.gpu)) {
      return false;
    }
  }
  message.cost = message_overhead + body.remaining() + header.payload_bytes;
  const MessageSize& limits = state_.options.limits;
  const Decoded decoded = decode_description(body, message.description, limits);
  if (!decoded.size.within(limits)) {
    // It was told the limits, and skipping its message would leave a gap.
    state_.request_end(state_.error(Errc::peer_lost, "it broke the protocol: ",
                                    describe_excess(decoded.size, limits, "this member's")));
    return false;
  }
  message.tag = message.description.tag;
  message.description.specs.put_gpu_tensors_on(state_.options.device);
  const std::size_t bytes = message.description.payload_bytes;
  if (header.type == FrameType::push) {
    message.pushed = true;
    message.cost += bytes;
    if (message.route != routes.link || !window_.allows_push(message.cost)) return false;
  }
  return decoded.ok && (offered ? bytes != 0 : bytes == header.payload_bytes);
}

void Receiver::on_offer(IncomingMessage& message) {
  if (message.route == state_.routes.link) window_.on_offered(message.description.payload_bytes);
  match_waiting(message);
  if (refusing_) {
    throw_away(message, FrameType::declined);
  } else if (message.request() != nullptr) {
    fetch(message);
  } else {
    unanswered_.emplace_hint(unanswered_.end(), message.offer, &message);
  }
}

void Receiver::on_inlined(IncomingMessage& message) {
  const std::size_t bytes = message.description.payload_bytes;
  message.stage = Stage::moving;
  match_waiting(message);
  place_at_once(message);
  if (message.into_request() == nullptr) spare_tensor_.saw(message.description);
  if (refusing_) throw_away(message, FrameType::declined);
  filling_ = &message;
  payload_left_ = bytes;
  if (bytes == 0) on_whole(message);
}

void Receiver::on_pushed(IncomingMessage& message) {
  begin_transfer(message);
  match_waiting(message);
  if (refusing_) throw_away(message, FrameType::declined);
}

void Receiver::place_at_once(IncomingMessage& message) {
  message.in_place = message.can_land_in_place({});
  if (message.in_place) return;
  if (message.description.payload_bytes <= max_small_payload) return message.allocate_on_heap();
  ask_for_placement(message, Task::allocate).may_block = false;
}

void Receiver::on_withdraw(std::uint64_t offer) {
  if (const auto found = unanswered_.find(offer); found != unanswered_.end()) {
    return throw_away(*found->second, FrameType::withdrawn);
  }
  if (accepted_.contains(offer)) return;
  const auto not_accepted = [&](Arrival& arrival) {
    return message_of(arrival).offer == offer && message_of(arrival).stage <= Stage::allocating;
  };
  if (Arrival* queued = matcher_.queued().find(not_accepted)) {
    throw_away(message_of(*queued), FrameType::withdrawn);
  } else if (Arrival* matched = matcher_.matched().find(not_accepted)) {
    message_of(*matched).withdraw_asked = true;
  }
}

void Receiver::on_payload(std::size_t bytes) {
  IncomingMessage& message = *filling_;
  message.cursor.advance(bytes);
  payload_left_ -= bytes;
  if (message.offer != 0) state_.effects.raise(Effects::Signal::transfer_moved);
  if (message.cursor.passed() == message.description.payload_bytes) on_whole(message);
}

void Receiver::on_transfer_finished(std::uint64_t offer) {
  state_.effects.raise(Effects::Signal::transfer_moved);
  on_whole(*accepted_.at(offer));
}

void Receiver::on_whole(IncomingMessage& message) {
  count_received(message.route, message.description.payload_bytes);
  if (message.offer != 0) {
    accepted_.erase(message.offer);
    if (!state_.routes.distant || message.route != state_.routes.link) {
      state_.frames.queue(FrameType::done, message.offer);
    }
  }
  if (message.discarded) {
    undeliverable_.remove(message);
    return recycle(message);
  }
  message.whole = true;
  message.stage = Stage::landed;
  advance(message);
  revisit();
}

// ---- Matching

bool Receiver::try_match(IncomingMessage& message, ReceiveRequest& request) {
  if (request.into && !message.fits(request.message.tensors)) {
    state_.fail(request, state_.error(Errc::mismatch, "the message from rank ", state_.rank,
                                      " with tag ", message.tag, " does not fit: ",
                                      message.describe_mismatch(request.message.tensors),
                                      "; it stays queued"));
    return false;
  }
  unqueue(message);
  matcher_.match(message, request);
  return true;
}

void Receiver::match_waiting(IncomingMessage& message) {
  while (Receive* receive = matcher_.first_waiting_for(message.tag)) {
    matcher_.stop_waiting(*receive);
    if (try_match(message, static_cast<ReceiveRequest&>(*receive))) return;
  }
}

void Receiver::unmatch(IncomingMessage& message, const Error& error) {
  ReceiveRequest& request = *message.request();
  matcher_.finish(message);
  matcher_.put_back(message);
  state_.fail(request, error);
}

void Receiver::unqueue(IncomingMessage& message) {
  count_as_prefetched(message, false);
  if (message.stage == Stage::offered && message.offer != 0) unanswered_.erase(message.offer);
}

void Receiver::count_as_prefetched(IncomingMessage& message, bool prefetched) noexcept {
  if (std::exchange(message.prefetched, prefetched) == prefetched) return;
  const std::size_t bytes = message.description.payload_bytes;
  prefetched_ = prefetched ? prefetched_ + bytes : prefetched_ - bytes;
  state_.effects.raise(Effects::Signal::prefetch_changed);
}

void Receiver::throw_away(IncomingMessage& message, FrameType answer) {
  unqueue(message);
  matcher_.remove_queued(message);
  if (message.stage == Stage::moving) {
    message.discarded = true;
    undeliverable_.push_back(message);
    return;
  }
  if (!message.whole) state_.frames.queue(answer, message.offer);
  recycle(message);
}

void Receiver::requeue(Message&& message, const Provenance& provenance) {
  if (refusing_ || matcher_.is_cut_off(message.tag, provenance.sequence)) return;
  IncomingMessage& restored = new_message();
  restored.restore(std::move(message), provenance);
  matcher_.put_back(restored);
  revisit_later(restored);
}

void Receiver::revisit_later(IncomingMessage& message) {
  if (message.stage == Stage::ready) message.stage = Stage::landed;
  to_revisit_.insert(message.sequence);
}

void Receiver::revisit() {
  while (!to_revisit_.empty()) {
    // The step before may have delivered this one too.
    IncomingMessage* message = find(to_revisit_.extract(to_revisit_.begin()).value());
    if (message == nullptr) continue;
    if (message->request() == nullptr) match_waiting(*message);
    advance(*message);
  }
}

// ---- Bringing a payload to its memory

void Receiver::advance(IncomingMessage& message) {
  const ReceiveRequest* request = message.request();
  if (request == nullptr) return;
  if (message.stage == Stage::offered) {
    fetch(message);
  } else if (message.stage == Stage::landed && !start_copy_if_needed(message, request->allocator)) {
    message.stage = Stage::ready;
    deliver(message);
  }
}

void Receiver::fetch(IncomingMessage& message) {
  const ReceiveRequest* request = message.request();
  const Device side = side_of(message);
  if (message.route == state_.routes.link) window_.on_fetched(message.description.payload_bytes);
  message.in_place = message.can_land_in_place(side);
  if (message.in_place && !request->buffers_busy) return accept(message);

  message.stage = Stage::allocating;
  PlacementJob& job =
      ask_for_placement(message, message.in_place ? Task::wait_for_buffers : Task::allocate);
  if (message.in_place || !message.wanted_on(side)) return;
  // It can be delivered in the tensors that it arrives in, so the program's allocator makes them.
  job.allocator = request != nullptr ? request->allocator : state_.options.allocator;
  job.may_block = job.allocator || side.type != DeviceType::cpu;
}

void Receiver::begin_transfer(IncomingMessage& message) {
  message.stage = Stage::moving;
  if (accepted_.empty()) state_.effects.raise(Effects::Signal::transfer_moved);
  accepted_.emplace(message.offer, &message);
}

void Receiver::accept(IncomingMessage& message) {
  begin_transfer(message);
  state_.frames.queue(FrameType::accept, message.offer);
  if (message.route == state_.routes.link) return;
  state_.effects.channel_transfers.push_back(
      {message.route, true, message.offer, message.destination()});
  state_.effects.raise(Effects::Signal::channel_transfers);
}

bool Receiver::start_copy_if_needed(IncomingMessage& message,
                                    const std::shared_ptr<const Allocator>& allocator) {
  if (const ReceiveRequest* into = message.into_request()) {
    if (message.in_place) return false;
    if (message.description.payload_bytes <= max_small_payload && message.wanted_on({}) &&
        std::ranges::all_of(message.tensors, on_cpu)) {
      for (std::size_t i = 0; i < message.tensors.size(); ++i) {
        copy_elements(into->message.tensors[i], message.tensors[i]);
      }
      message.in_place = true;
      return false;
    }
  } else if (allocator ? allocator.get() == message.made_by : message.on_own_devices()) {
    return false;
  }
  message.stage = Stage::copying;
  ask_for_placement(message, Task::copy).allocator = allocator;
  return true;
}

PlacementJob& Receiver::ask_for_placement(IncomingMessage& message, Task task) {
  PlacementJob job{.sequence = message.sequence,
                   .task = task,
                   .side = side_of(message),
                   .specs = message.description.specs,
                   .landed = message.tensors};
  if (ReceiveRequest* into = message.into_request()) {
    job.buffers = into->message.tensors;
    if (task != Task::allocate && into->buffers_busy) job.busy_receive = into;
  }
  state_.effects.raise(Effects::Signal::placements);
  return state_.effects.placements.emplace_back(std::move(job));
}

void Receiver::on_placed(const PlacementJob& job, Result<std::vector<Tensor>> made) {
  // A message that came unasked is in neither of the matcher's lists if it is being thrown away.
  const bool unasked = payload_left_ != 0 && filling_->sequence == job.sequence;
  IncomingMessage* message = unasked ? filling_ : find(job.sequence);
  if (message == nullptr) return;

  if (!made) {
    on_shortage(*message, made.error());
  } else if (job.task == Task::copy && job.buffers) {
    message->in_place = true;
  } else {
    message->tensors = std::move(*made);
    message->made_by = job.allocator.get();
  }
  if (made && job.task == Task::copy) {
    message->stage = Stage::landed;
    advance(*message);
  } else if (made && !unasked) {
    accept(*message);
  }
  revisit();
}

void Receiver::on_shortage(IncomingMessage& message, const Error& cause) {
  const Error error =
      state_.error(cause.code, "cannot take a message from rank ", state_.rank, ": ", cause.cause);
  // As a rule the receive fails, and the message waits for the next one. That cannot be done if its
  // payload is already coming, if an inbox would stall behind it, or if a later receive of its tag
  // would overtake it. Then it is lost, and the session ends at that gap.
  if (message.stage == Stage::moving || message.request() == nullptr ||
      successor_of(message) != nullptr || refusing_) {
    message.whole = false;
    return state_.request_end(error);
  }
  message.stage = message.whole ? Stage::landed : Stage::offered;
  message.in_place = false;
  unmatch(message, error);
  if (!message.whole) {
    if (message.withdraw_asked) return throw_away(message, FrameType::withdrawn);
    unanswered_.emplace(message.offer, &message);
  }
  revisit_later(message);
}

void Receiver::deliver(IncomingMessage& first) {
  for (IncomingMessage* next = &first;
       next != nullptr && next->stage == Stage::ready && matcher_.in_turn(*next);) {
    IncomingMessage& message = *std::exchange(next, successor_of(*next));
    ReceiveRequest& request = *message.request();
    matcher_.finish(message);
    message.move_to(request.message, request.provenance);
    recycle(message);
    if (request.returns_message) requeue(std::exchange(request.message, {}), request.provenance);
    state_.succeed(request);
  }
}

// ---- Flow control, and the end

std::optional<Fetchable> Receiver::next_to_fetch(const Backlog& leftovers) const {
  if (unanswered_.empty()) return {};
  const IncomingMessage& message = *unanswered_.begin()->second;
  const std::size_t bytes = message.description.payload_bytes;
  const std::size_t held = prefetched_ + leftovers.prefetched + window_.in_use();
  // The inbox takes the oldest message first. So that one must not wait for later ones, which count
  // against the limit if their receives were dropped.
  const bool next_for_inbox = leftovers.prefetched == 0 && &message == matcher_.queued().first();
  if (held != 0 && !next_for_inbox && held + bytes > state_.options.prefetch_limit) return {};
  return Fetchable{message.sequence, bytes, next_for_inbox};
}

void Receiver::fetch_ahead() {
  IncomingMessage& message = *unanswered_.extract(unanswered_.begin()).mapped();
  count_as_prefetched(message, true);
  fetch(message);
}

void Receiver::update_flow(const Backlog& leftovers) {
  matcher_.plan(leftovers.cost, flow_);
  for (const FlowAction& action : flow_) {
    if (action.kind == FlowAction::Kind::credit) {
      state_.frames.queue(FrameType::credit, static_cast<std::uint32_t>(action.value));
    } else if (action.kind == FlowAction::Kind::want) {
      state_.frames.queue(FrameType::want, action.value, !action.tag, action.tag.value_or(0));
    } else {
      state_.frames.queue(FrameType::unwant, action.value);
    }
  }
  flow_.clear();
}

void Receiver::refuse_all(const Error& error) {
  refusing_ = true;
  while (Receive* receive = matcher_.waiting().first()) {
    matcher_.stop_waiting(*receive);
    state_.fail(static_cast<ReceiveRequest&>(*receive), error);
  }
  matcher_.queued().for_each(
      [&](Arrival& arrival) { throw_away(message_of(arrival), FrameType::declined); });
}

void Receiver::end() {
  spare_tensor_.forget();
  while (Receive* receive = matcher_.waiting().first()) {
    matcher_.stop_waiting(*receive);
    state_.fail_with_loss(static_cast<ReceiveRequest&>(*receive));
  }
  unanswered_.clear();
  accepted_.clear();
  payload_left_ = 0;
  matcher_.cut(undeliverable_);
  undeliverable_.for_each([&](Arrival& arrival) { unqueue(message_of(arrival)); });
  trim();
}

void Receiver::release() {
  while (Arrival* arrival = undeliverable_.pop_front()) {
    IncomingMessage& message = message_of(*arrival);
    if (ReceiveRequest* request = message.request()) state_.fail_with_loss(*request);
    recycle(message);
  }
}

}  // namespace manyworld::detail
