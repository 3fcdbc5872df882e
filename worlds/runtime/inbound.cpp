// The receiving half of a session: frames come in, receives are matched, messages go out.
#include "worlds/runtime/inbound.hpp"

#include <algorithm>

#include "core/access.hpp"
#include "worlds/runtime/session.hpp"

namespace manyworld::detail {
namespace {

using Stage = Parcel::Stage;

void time_delivery(const Parcel& parcel, Tally& tally) {
  if (parcel.arrived != never) record_since(parcel.arrived, tally.latencies.delivery);
}

}  // namespace

Inbound::~Inbound() {
  while (Arrival* arrival = matcher_.queued().first()) {
    matcher_.drop(*arrival);
    spare_.push_back(*arrival);
  }
  while (Arrival* arrival = spare_.pop_front()) delete static_cast<Parcel*>(arrival);
}

Parcel& Inbound::new_parcel() {
  return spare_.empty() ? *new Parcel : static_cast<Parcel&>(*spare_.pop_front());
}

void Inbound::recycle(Parcel& parcel) noexcept {
  constexpr std::size_t max_spares = recycling_enabled ? 64 : 0;
  constexpr std::size_t max_spare_cost = std::size_t{128} << 10U;
  if (spare_.size() == max_spares || parcel.cost > max_spare_cost || session_.ended()) {
    delete &parcel;
    return;
  }
  parcel.reset();
  spare_.insert_before(spare_.first(), parcel);
}

void Inbound::post(RecvOp& op) {
  if (Arrival* arrival = matcher_.first_queued_for(op.tag)) {
    auto& parcel = static_cast<Parcel&>(*arrival);
    if (try_match(parcel, op)) advance(parcel);
    return;
  }
  if (session_.ended()) return session_.fail_with_loss(op);
  const std::size_t limit = session_.context().settings.options.max_pending_receives;
  if (pending() < limit) return matcher_.wait(op);
  session_.fail(op, session_.error(Errc::queue_full, limit, " receives from rank ", session_.rank(),
                                   " are pending; wait for some, or raise max_pending_receives"));
}

void Inbound::cancel(RecvOp& op, Errc why) {
  if (op.matched) return;
  matcher_.stop_waiting(op);
  session_.fail(op,
                session_.unmatched_error(why, cat("receive from rank ", session_.rank()), op.tag));
}

void Inbound::drop(RecvOp& op) {
  if (!op.matched) return cancel(op, Errc::cancelled);
  op.returns_message = true;
  Parcel* own = parcel_of(op);
  if (own == nullptr || refusing_) return;

  // Later receives of its tag each move up by one message, so that they get them in order.
  while (auto* next = static_cast<Parcel*>(Matcher::successor(*own))) {
    if (next->op()->into) break;
    std::swap(own->receive, next->receive);
    revisit_later(*own);
    own = next;
  }
  // A `recv_into` cannot move up. The message before it goes back only once it is whole, since the
  // `recv_into` must not end before then.
  if (Matcher::successor(*own) == nullptr) {
    unmatch(*own, session_.error(Errc::cancelled, "the receive was dropped"));
    own->prefetched = own->offer != 0;
    if (own->prefetched) prefetched_ += own->description.payload_bytes;
  }
  revisit_later(*own);
  revisit();
}

Parcel* Inbound::parcel_of(const RecvOp& op) const {
  return static_cast<Parcel*>(
      matcher_.matched().find([&](const Arrival& arrival) { return arrival.receive == &op; }));
}

Parcel* Inbound::movable_parcel(const RecvOp& op) const {
  Parcel* parcel = parcel_of(op);
  if (parcel == nullptr || parcel->stage == Stage::converting) return nullptr;
  const bool on_link = parcel->stage == Stage::moving && parcel->route == session_.routes().link;
  return !parcel->in_place || parcel->whole || on_link ? parcel : nullptr;
}

void Inbound::drop_into(RecvOp& op, std::vector<Tensor> copies) {
  Parcel* parcel = parcel_of(op);
  if (parcel == nullptr) return;  // The session has ended meanwhile.
  if (std::exchange(parcel->in_place, false)) {
    parcel->tensors = std::move(copies);
    parcel->made_by = nullptr;
  }
  op.into = false;
  op.value.tensors.clear();
  drop(op);
}

void Inbound::revisit_later(Parcel& parcel) {
  if (parcel.stage == Stage::ready) parcel.stage = Stage::landed;
  to_revisit_.insert(parcel.sequence);
}

// A step can deliver and free any parcel, or end the session, so each is looked up anew.
void Inbound::revisit() {
  if (std::exchange(revisiting_, true)) return;
  while (!to_revisit_.empty()) {
    Parcel* parcel = find(to_revisit_.extract(to_revisit_.begin()).value());
    if (parcel == nullptr) continue;
    if (parcel->op() == nullptr) match_waiting(*parcel);
    advance(*parcel);
  }
  revisiting_ = false;
}

void Inbound::unmatch(Parcel& parcel, const Error& error) {
  RecvOp& op = *parcel.op();
  matcher_.finish(parcel);
  matcher_.put_back(parcel);
  session_.fail(op, error);
}

TimePoint Inbound::expire(TimePoint now) {
  TimePoint next = never;
  matcher_.waiting().for_each([&](Receive& receive) {
    auto& op = static_cast<RecvOp&>(receive);
    if (op.deadline <= now) return cancel(op, Errc::timeout);
    next = std::min(next, op.deadline);
  });
  return next;
}

bool Inbound::try_match(Parcel& parcel, RecvOp& op) {
  if (op.into && !parcel.fits(op.value.tensors)) {
    session_.fail(op, session_.error(Errc::mismatch, "the message from rank ", session_.rank(),
                                     " with tag ", parcel.tag,
                                     " does not fit: ", parcel.describe_mismatch(op.value.tensors),
                                     "; it stays queued"));
    return false;
  }
  unqueue(parcel);
  matcher_.match(parcel, op);
  return true;
}

void Inbound::match_waiting(Parcel& parcel) {
  while (Receive* receive = matcher_.first_waiting_for(parcel.tag)) {
    matcher_.stop_waiting(*receive);
    if (try_match(parcel, static_cast<RecvOp&>(*receive))) return;
  }
}

void Inbound::unqueue(Parcel& parcel) {
  if (std::exchange(parcel.prefetched, false)) prefetched_ -= parcel.description.payload_bytes;
  if (parcel.stage != Stage::offered) return;
  if (const auto found = std::ranges::find(offers_, &parcel); found != offers_.end()) {
    offers_.erase(found);
  }
}

void Inbound::deliver(Parcel& first) {
  for (Parcel* parcel = &first;
       parcel != nullptr && parcel->stage == Stage::ready && matcher_.in_turn(*parcel);) {
    Parcel& current = *std::exchange(parcel, static_cast<Parcel*>(Matcher::successor(*parcel)));
    RecvOp& op = *current.op();
    matcher_.finish(current);
    if (!op.returns_message) time_delivery(current, session_.tally());
    current.fill(op.value, op.provenance);
    recycle(current);
    if (op.returns_message) {
      requeue(std::exchange(op.value, {}), op.provenance);
    } else {
      op.value.from = Access::handle<Peer>(op.session);
    }
    session_.succeed(op);
  }
  if (!to_revisit_.empty()) revisit();
}

void Inbound::put_back(Message&& message, const Provenance& provenance) {
  requeue(std::move(message), provenance);
  revisit();
}

void Inbound::requeue(Message&& message, const Provenance& provenance) {
  if (refusing_) return;
  Parcel& parcel = new_parcel();
  parcel.refill(std::move(message), provenance);
  matcher_.put_back(parcel);
  revisit_later(parcel);
}

bool Inbound::has_message_for_inbox() {
  auto* oldest = static_cast<Parcel*>(matcher_.queued().first());
  return oldest != nullptr && oldest->stage == Stage::landed && matcher_.in_turn(*oldest) &&
         !convert(*oldest, session_.context().settings.allocator);
}

void Inbound::take_for_inbox(Message& message, Provenance& provenance) {
  auto& parcel = static_cast<Parcel&>(*matcher_.queued().first());
  unqueue(parcel);
  matcher_.drop(parcel);
  time_delivery(parcel, session_.tally());
  parcel.fill(message, provenance);
  message.from = session_.peer();
  recycle(parcel);
}

std::size_t Inbound::discard(Tag tag) {
  std::size_t count = 0;
  matcher_.queued().for_each([&](Arrival& arrival) {
    if (arrival.tag != tag) return;
    throw_away(static_cast<Parcel&>(arrival), FrameType::done);
    ++count;
  });
  return count;
}

void Inbound::throw_away(Parcel& parcel, FrameType answer) {
  unqueue(parcel);
  matcher_.drop(parcel);
  if (parcel.stage == Stage::moving) {
    parcel.discarded = true;
    doomed_.push_back(parcel);
    return;
  }
  if (!parcel.whole) session_.writer().queue(answer, parcel.offer);
  recycle(parcel);
}

void Inbound::refuse_all(const Error& error) {
  refusing_ = true;
  while (Receive* receive = matcher_.waiting().first()) {
    matcher_.stop_waiting(*receive);
    session_.fail(static_cast<RecvOp&>(*receive), error);
  }
  matcher_.queued().for_each(
      [&](Arrival& arrival) { throw_away(static_cast<Parcel&>(arrival), FrameType::declined); });
}

void Inbound::settle(const Backlog& leftovers) {
  const Settings& settings = session_.context().settings;
  while (!offers_.empty() && session_.inbox_active()) {
    Parcel& parcel = *offers_.front();
    const std::size_t held = prefetched_ + leftovers.prefetched;
    const std::size_t bytes = parcel.description.payload_bytes;
    if (held != 0 && held + bytes > settings.options.prefetch_limit) break;
    offers_.pop_front();
    parcel.prefetched = true;
    prefetched_ += bytes;
    fetch(parcel);
  }

  matcher_.plan(leftovers.cost, flow_);
  for (const FlowAction& action : flow_) {
    FrameWriter& writer = session_.writer();
    if (action.kind == FlowAction::Kind::credit) {
      writer.queue(FrameType::credit, static_cast<std::uint32_t>(action.value));
    } else if (action.kind == FlowAction::Kind::want) {
      writer.queue(FrameType::want, action.value, !action.tag, action.tag.value_or(0));
    } else {
      writer.queue(FrameType::unwant, action.value);
    }
  }
  flow_.clear();
}

bool Inbound::on_frame(const FrameHeader& header, ByteReader& body) {
  if (header.type == FrameType::message || header.type == FrameType::offer) {
    return on_header(header, body);
  }
  const auto id = body.get<std::uint64_t>();
  if (header.type == FrameType::wanted) {
    next_uses_want_ = id;
  } else if (header.type == FrameType::withdraw) {
    on_withdraw(id);
  } else {
    filling_ = find_moving(id);
    if (filling_ == nullptr || filling_->route != session_.routes().link) return false;
    const std::size_t missing = filling_->description.payload_bytes - filling_->cursor.passed();
    if (header.payload_bytes > missing) return false;
    payload_left_ = header.payload_bytes;
  }
  return true;
}

bool Inbound::on_header(const FrameHeader& header, ByteReader& body) {
  const bool offered = header.type == FrameType::offer;
  Parcel& parcel = new_parcel();
  const Routes& routes = session_.routes();
  bool valid = true;
  parcel.route = routes.link;
  if (offered) {
    parcel.offer = body.get<std::uint64_t>();
    parcel.route = body.get<Route>();
    valid = parcel.offer != 0 && (parcel.route == routes.host || parcel.route == routes.gpu.route);
  }
  parcel.cost = message_overhead + body.remaining() + header.payload_bytes;
  const MessageSize limits = limits_of(session_.context().settings.options);
  Decoded decoded;
  try {
    decoded = decode_description(body, parcel.description, limits);
  } catch (const std::bad_alloc&) {
    recycle(parcel);
    throw;
  }
  if (!decoded.size.within(limits)) {
    recycle(parcel);
    // It knew the limits, and skipping its message would leave a gap.
    session_.lose("it broke the protocol: " +
                  describe_excess(decoded.size, limits, "this member's"));
    return true;
  }
  valid = valid && decoded.ok;
  const std::size_t bytes = parcel.description.payload_bytes;
  parcel.tag = parcel.description.tag;
  valid = valid && (offered ? bytes != 0 : bytes == header.payload_bytes);
  if (!valid || !matcher_.arrive(parcel, std::exchange(next_uses_want_, 0))) {
    recycle(parcel);
    return false;
  }
  if (session_.tally().deliveries.picks()) parcel.arrived = Clock::now();
  for (TensorSpec& spec : parcel.description.specs) {
    if (spec.device.type != DeviceType::cpu) spec.device = session_.context().communicator.device();
  }

  if (offered) {
    match_waiting(parcel);
    if (refusing_) {
      throw_away(parcel, FrameType::declined);
    } else if (parcel.op() != nullptr) {
      fetch(parcel);
    } else {
      offers_.push_back(&parcel);
    }
    return true;
  }

  parcel.stage = Stage::moving;
  match_waiting(parcel);
  parcel.land_on_host(session_.context().memory);
  if (refusing_) throw_away(parcel, FrameType::declined);
  filling_ = &parcel;
  payload_left_ = bytes;
  if (bytes == 0) on_whole(parcel);
  return true;
}

void Inbound::on_withdraw(std::uint64_t offer) {
  const auto unanswered = [&](const Arrival& arrival) {
    const auto& parcel = static_cast<const Parcel&>(arrival);
    return parcel.offer == offer && parcel.stage <= Stage::allocating;
  };
  if (Arrival* queued = matcher_.queued().find(unanswered)) {
    throw_away(static_cast<Parcel&>(*queued), FrameType::withdrawn);
  } else if (Arrival* matched = matcher_.matched().find(unanswered)) {
    static_cast<Parcel*>(matched)->withdraw_asked = true;
  }
}

void Inbound::end() {
  while (Receive* receive = matcher_.waiting().first()) {
    matcher_.stop_waiting(*receive);
    session_.fail_with_loss(static_cast<RecvOp&>(*receive));
  }
  offers_.clear();
  moving_.clear();
  payload_left_ = 0;
  matcher_.cut(doomed_);
  doomed_.for_each([&](Arrival& arrival) { unqueue(static_cast<Parcel&>(arrival)); });
  while (Arrival* arrival = spare_.pop_front()) delete static_cast<Parcel*>(arrival);
}

void Inbound::release() {
  while (Arrival* arrival = doomed_.pop_front()) {
    auto& parcel = static_cast<Parcel&>(*arrival);
    if (RecvOp* op = parcel.op()) session_.fail_with_loss(*op);
    recycle(parcel);
  }
}

}  // namespace manyworld::detail
