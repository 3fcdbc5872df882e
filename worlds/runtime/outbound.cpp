// The sending half of a session: turns sends into frames, and ends them.
#include "worlds/runtime/outbound.hpp"

#include <algorithm>

#include "worlds/runtime/session.hpp"

namespace manyworld::detail {
namespace {

using SendStage = SendOp::Stage;

/// Other messages and heartbeats can go between chunks, in the same write.
constexpr std::size_t room_for_headers = 64;
/// Small messages share a batch until it has this size.
constexpr std::size_t full_batch_bytes = std::size_t{15} << 10U;

void add_payload(FrameWriter& writer, SendOp& op, std::size_t bytes) {
  while (bytes != 0) {
    const Bytes part = op.cursor.peek(op.payload, bytes);
    writer.add_payload(part);
    op.cursor.advance(part.size());
    bytes -= part.size();
  }
}

void start_timing(SendOp& op, Tally& tally) {
  const bool small = op.inlined && !op.held;
  if (small && !tally.small_sends.picks()) return;
  op.timed_in = small ? &tally.latencies.small_send : &tally.latencies.large_send;
  if (op.started == never) op.started = Clock::now();
}

}  // namespace

void Outbound::post(SendOp& op) {
  if (!op.size.within(peer_limits_)) return refuse(op);
  const std::size_t limit = session_.context().settings.options.max_pending_sends;
  if (unfinished() < limit) {
    start_timing(op, session_.tally());
    if (op.held) newly_held_.emplace_back(op);
    return queue_.push(op);
  }
  session_.fail(op, session_.error(Errc::queue_full, limit, " sends to rank ", session_.rank(),
                                   " are unfinished; wait for some, or raise max_pending_sends"));
}

void Outbound::refuse(SendOp& op) {
  ++session_.tally().sends_refused;
  Error error = op.refusal_by_peer(session_.context(), session_.rank(), peer_limits_);
  error.peer = session_.peer();
  fail_alone(op, error);
}

void Outbound::on_limits(const MessageSize& limits) {
  peer_limits_ = limits;
  // These were posted before the peer had said. One that a worker is copying is looked at there.
  std::vector<Ref<SendOp>> beyond;
  queue_.queued().for_each([&](Send& send) {
    auto& op = static_cast<SendOp&>(send);
    if (op.stage == SendStage::queued && !op.size.within(limits)) beyond.emplace_back(op);
  });
  for (const Ref<SendOp>& op : beyond) {
    if (op->ended()) continue;  // A detached one has ended the session.
    queue_.remove(*op);
    refuse(*op);
  }
}

void Outbound::cancel(SendOp& op, Errc why) {
  op.deadline = never;
  if (op.stage == SendStage::queued) {
    queue_.remove(op);
    give_up(op, why);
  } else if (op.stage == SendStage::copying) {
    op.withdrawing = op.withdrawing.value_or(why);
  } else if (op.stage == SendStage::writing) {
    batch_must_let_go_ = true;
  } else if (op.stage == SendStage::offered && op.abandoned && why == Errc::timeout) {
    // A withdrawal would let later messages close the gap before the session ends.
    offers_.erase(op.offer);
    give_up(op, why);
  } else if (op.stage == SendStage::offered && !op.withdrawing) {
    op.withdrawing = why;
    session_.writer().queue(FrameType::withdraw, op.offer);
  }
}

TimePoint Outbound::expire(TimePoint now) {
  TimePoint next = never;
  std::vector<Ref<SendOp>> overdue;
  const auto look_at = [&](SendOp& op) {
    if (op.deadline <= now) overdue.emplace_back(op);
    if (op.deadline > now) next = std::min(next, op.deadline);
  };
  queue_.queued().for_each([&](Send& send) { look_at(static_cast<SendOp&>(send)); });
  writing_.for_each([&](Send& send) { look_at(static_cast<SendOp&>(send)); });
  for (const auto& [offer, op] : offers_) look_at(*op);
  // A detached one ends the session as it fails, and with it the others.
  for (const Ref<SendOp>& op : overdue) {
    if (!op->ended()) cancel(*op, Errc::timeout);
  }
  return next;
}

Error Outbound::unmatched_error(const SendOp& op, Errc why) {
  return session_.unmatched_error(why, cat("send to rank ", session_.rank()), op.tag);
}

void Outbound::give_up(SendOp& op, Errc why) { fail_alone(op, unmatched_error(op, why)); }

void Outbound::fail_alone(SendOp& op, const Error& error) {
  const bool leaves_gap = op.abandoned && error.code != Errc::cancelled;
  session_.fail(op, error);
  if (leaves_gap) session_.end_for_gap(error);
}

Route Outbound::route_of(const SendOp& op) const {
  return op.on_gpu ? *session_.routes().gpu.route : session_.routes().host;
}

bool Outbound::load(FrameWriter& writer, std::size_t step) {
  chunk_next_ = !chunk_next_;
  const bool loaded =
      (chunk_next_ && load_chunk(writer, step)) || load_headers(writer) || load_chunk(writer, step);
  steps_ += loaded ? 1 : 0;
  return loaded;
}

bool Outbound::load_headers(FrameWriter& writer) {
  SendOp* last = nullptr;
  bool payload_follows = false;
  do {
    const SendQueue::Turn turn = queue_.next();
    if (turn.send == nullptr) break;
    if (turn.want != 0) writer.queue(FrameType::wanted, turn.want);
    last = static_cast<SendOp*>(turn.send);
    payload_follows = queue_header(writer, *last);
  } while (!payload_follows && writer.queued_bytes() < full_batch_bytes);
  if (last == nullptr) return false;
  writer.load();
  if (payload_follows) add_payload(writer, *last, last->payload_bytes);
  return true;
}

bool Outbound::queue_header(FrameWriter& writer, SendOp& op) {
  const bool inlined = op.inlined;
  ByteWriter& body = inlined ? writer.begin(FrameType::message, op.payload_bytes)
                             : writer.begin(FrameType::offer, 0);
  if (inlined) {
    op.stage = SendStage::writing;
    writing_.push_back(op);
  } else {
    op.stage = SendStage::offered;
    op.offer = ++last_offer_;
    offers_.emplace(op.offer, &op);
    body.put(op.offer, route_of(op));
    session_.channels().prepare(route_of(op));
  }
  encode_description(body, op.tag, op.metadata, op.tensors);
  writer.end();
  if (!inlined) return false;
  if (op.payload_bytes > max_batched_payload) return true;
  for (const Tensor& tensor : op.payload)
    writer.queue_payload({static_cast<const std::byte*>(tensor.data()), tensor.nbytes()});
  return false;
}

bool Outbound::load_chunk(FrameWriter& writer, std::size_t step) {
  if (moving_.empty()) return false;
  SendOp& op = *moving_.front();
  const std::size_t bytes =
      std::min(step - room_for_headers, op.payload_bytes - op.cursor.passed());
  writer.begin(FrameType::data, bytes).put(op.offer);
  writer.end();
  writer.load();
  add_payload(writer, op, bytes);
  if (op.cursor.passed() == op.payload_bytes) {
    finishing_ = &op;
    moving_.pop_front();
  }
  return true;
}

void Outbound::let_go_of_batch() {
  session_.writer().copy_batch();
  on_written();
}

bool Outbound::switch_to_copies(SendOp& op, std::vector<Tensor>& copies, bool writer_busy) {
  const bool on_link = finishing_ == &op || std::ranges::count(moving_, &op) != 0;
  if (op.stage == SendStage::copying || (op.stage == SendStage::accepted && !on_link)) return false;
  if (op.stage == SendStage::writing || op.cursor.passed() != 0) {
    if (writer_busy) return false;
    if (session_.writer().batch_bytes() != 0) session_.writer().copy_batch();
  }
  if (op.stage == SendStage::writing) {
    on_written();
  } else {
    op.swap_tensors(copies);
  }
  return true;
}

void Outbound::fail_queued_for_leaving_peer() {
  queue_.queued().for_each([&](Send& send) {
    if (&send == copying_) return;
    queue_.remove(send);
    fail_for_leaving_peer(static_cast<SendOp&>(send));
  });
}

void Outbound::fail_for_leaving_peer(SendOp& op) {
  session_.fail(op, session_.error(Errc::peer_left, "rank ", session_.rank(),
                                   " left without receiving the message"));
}

void Outbound::on_written() {
  batch_must_let_go_ = false;
  while (Send* send = writing_.pop_front())
    succeed(static_cast<SendOp&>(*send), session_.routes().link);
  if (SendOp* op = std::exchange(finishing_, nullptr)) on_transfer_finished(op->offer);
}

void Outbound::on_transfer_finished(std::uint64_t offer) {
  SendOp& op = *offers_.at(offer);
  op.moved = true;
  end_if_complete(op);
}

void Outbound::end_if_complete(SendOp& op) {
  if (!op.moved || !op.acknowledged) return;
  offers_.erase(op.offer);
  succeed(op, route_of(op));
}

void Outbound::succeed(SendOp& op, std::optional<Route> route) {
  Tally& tally = session_.tally();
  ++tally.messages_sent;
  if (route) tally.on(*route).sent += op.payload_bytes;
  if (op.timed_in != nullptr) record_since(op.started, *op.timed_in);
  session_.succeed(op);
}

bool Outbound::on_frame(FrameType type, ByteReader& body) {
  if (type == FrameType::credit) {
    ++steps_;
    queue_.grant(body.get<std::uint32_t>());
    return true;
  }
  if (type == FrameType::limits) {
    const MessageSize limits{body.get<std::uint64_t>(), body.get<std::uint64_t>(),
                             body.get<std::uint64_t>(), body.get<std::uint64_t>()};
    if (body.ok()) on_limits(limits);
    return true;
  }
  const auto id = body.get<std::uint64_t>();
  if (type == FrameType::want) {
    const bool any = body.get<bool>();
    const Tag tag = body.get<Tag>();
    queue_.want(id, any ? any_tag : tag);
    return true;
  }
  if (type == FrameType::unwant) {
    queue_.unwant(id);
    return true;
  }
  const auto found = offers_.find(id);
  return found != offers_.end() && on_answer(type, *found->second);
}

bool Outbound::on_answer(FrameType type, SendOp& op) {
  ++steps_;
  if (op.stage == SendStage::accepted) {
    if (type != FrameType::done) return false;
    op.acknowledged = true;
    end_if_complete(op);
    return true;
  }
  if (type == FrameType::accept) {
    op.stage = SendStage::accepted;
    if (!session_.channels().start(route_of(op), Direction::outgoing, op.offer, op.payload))
      moving_.push_back(&op);
    return true;
  }
  if (type == FrameType::withdrawn && !op.withdrawing) return false;
  offers_.erase(op.offer);
  if (type == FrameType::withdrawn) {
    give_up(op, *op.withdrawing);
  } else if (type == FrameType::declined) {
    fail_for_leaving_peer(op);
  } else {
    succeed(op, std::nullopt);
  }
  return true;
}

void Outbound::end() {
  moving_.clear();
  finishing_ = nullptr;
  while (Send* send = queue_.queued().first()) {
    queue_.remove(*send);
    if (send != copying_) session_.fail_with_loss(static_cast<SendOp&>(*send));
  }
  newly_held_.clear();
  held_.clear();
  std::erase_if(offers_, [&](const auto& entry) {
    SendOp& op = *entry.second;
    if (op.stage != SendStage::offered) return false;
    // The receiver may have honoured the withdrawal and taken later messages of the tag. None of
    // this one has left, so it ends as it was asked to, and the sender knows of the gap.
    if (op.withdrawing) {
      session_.fail(op, unmatched_error(op, *op.withdrawing));
    } else {
      session_.fail_with_loss(op);
    }
    return true;
  });
}

void Outbound::release() {
  if (SendOp* op = std::exchange(copying_, nullptr)) session_.fail_with_loss(*op);
  while (Send* send = writing_.pop_front()) session_.fail_with_loss(static_cast<SendOp&>(*send));
  for (const auto& [offer, op] : std::exchange(offers_, {})) {
    if (op->acknowledged) {
      succeed(*op, route_of(*op));
    } else {
      session_.fail_with_loss(*op);
    }
  }
}

bool Outbound::has_unanswered_offer() const {
  return std::any_of(offers_.begin(), offers_.end(),
                     [](const auto& entry) { return entry.second->stage == SendStage::offered; });
}

}  // namespace manyworld::detail
