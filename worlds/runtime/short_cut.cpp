// The short cuts for a small message: from the caller's tensors into the link, and from the link
// into the buffers of a `recv_into`, with no queue between.
//
// Each is taken only when the long way would have had the same outcome at once, and changes nothing
// if it is not. So every failure, and every message that has to wait, is the long way's business.
#include "core/access.hpp"
#include "link/plain_frame.hpp"
#include "worlds/runtime/session.hpp"
#include "worlds/runtime/slot.hpp"

namespace manyworld::detail {
namespace {

/// A send that has succeeded before its call returns.
class SentOp final : public PlainOperation<void>, public Recycled<SentOp> {
 public:
  explicit SentOp(const std::shared_ptr<SerialQueue>& queue) : PlainOperation(queue) {
    publish_unshared();
  }
};

}  // namespace

Work<void> Slot::send(std::span<const Tensor> tensors, const SendOptions& options) {
  bool sent = false;
  if (const std::optional<PlainFrame> frame = PlainFrame::of(options.metadata, tensors)) {
    const Lock lock(mutex_);
    sent = undisturbed() && current_->send_at_once(*frame, options.tag);
    if (sent) reached_ = current_->ordinal();
  }
  if (sent) return Work<void>(new SentOp(context_->callbacks));
  return post(std::make_unique<SendOp>(*context_, rank_, tensors, options));
}

Work<void> Session::send(std::span<const Tensor> tensors, const SendOptions& options) {
  bool sent = false;
  if (const std::optional<PlainFrame> frame = PlainFrame::of(options.metadata, tensors)) {
    const Lock lock(mutex_);
    sent = send_at_once(*frame, options.tag);
  }
  if (sent) return Work<void>(new SentOp(context_.callbacks));
  auto owned = std::make_unique<SendOp>(context_, rank_, tensors, options);
  SendOp& op = *owned;
  if (op.strided) op.pack(context_, rank_, peer_limits());
  op.session = shared_from_this();
  Work<void> work(owned.release());
  Lock lock(mutex_);
  post(op, lock);
  return work;
}

bool Session::send_at_once(const PlainFrame& frame, Tag tag) {
  if (!live() || closed_ || writing_ || more_to_write_) return false;
  if (!outbound_.send_at_once(frame, tag, *link_)) return false;
  ++traffic_;
  return true;
}

[[gnu::flatten]] bool Outbound::send_at_once(const PlainFrame& frame, Tag tag, Link& link) {
  const Context& context = session_.context();
  const WorldOptions& options = context.settings.options;
  const MessageSize size = frame.size();
  if (!queue_.clear() || unfinished() >= options.max_pending_sends ||
      !context.communicator.inlines(size.bytes) || !size.within(limits_of(options)) ||
      !size.within(peer_limits_)) {
    return false;
  }
  std::byte* place = link.reserve(frame.bytes());
  if (place == nullptr) return false;

  Tally& tally = session_.tally();
  const TimePoint started = tally.small_sends.picks() ? Clock::now() : never;
  frame.write(place, tag);
  link.commit(frame.bytes());
  queue_.charge(message_overhead + frame.content_bytes());
  ++tally.messages_sent;
  tally.on(session_.routes().link).sent += size.bytes;
  if (started != never) record_since(started, tally.latencies.small_send);
  return true;
}

[[gnu::flatten]] bool Session::wait_at_once(RecvOp& op) {
  if (!live() || closed_ || op.deadline != never || burst_.gathered() != 0 ||
      !inbound_.wait_at_once(op))
    return false;
  op.add_reference();
  return true;
}

bool Inbound::wait_at_once(RecvOp& op) {
  const std::size_t limit = session_.context().settings.options.max_pending_receives;
  if (!matcher_.queued().empty() || !matcher_.has_credit() || pending() >= limit) return false;
  matcher_.wait(op);
  return true;
}

std::optional<Poll> Session::poll_at_once() {
  constexpr int max_messages = 256;
  if (reading_ || !reader_.between_frames() || inbound_.in_payload() || lane_.in_payload() ||
      !nothing_to_write()) {
    return {};
  }
  const ConstBytes first = link_->peek();
  if (first.empty()) return Poll::idle;
  std::size_t taken = inbound_.take_at_once(first);
  if (taken == 0) return {};
  // A look at a dry link costs a cache miss or a system call, so it needs a receive to be for.
  for (int count = 1; taken != 0; ++count) {
    link_->skip(taken);
    const bool more = count < max_messages && inbound_.expects_more();
    taken = more ? inbound_.take_at_once(link_->peek()) : 0;
  }
  ++traffic_;
  liveness_.heard(coarse_now());
  return Poll::progressed;
}

[[gnu::flatten]] std::size_t Inbound::take_at_once(ConstBytes stream) {
  auto* op = static_cast<RecvOp*>(matcher_.next_in_line());
  if (op == nullptr || !op->into || next_uses_want_ != 0) return 0;
  const std::optional<PlainFrame> frame = PlainFrame::of({}, op->value.tensors);
  const std::optional<Tag> tag = frame ? frame->recognise(stream) : std::nullopt;
  if (!tag || !takes(op->tag, *tag)) return 0;

  Tally& tally = session_.tally();
  const TimePoint arrived = tally.deliveries.picks() ? Clock::now() : never;
  matcher_.pass(*op, message_overhead + frame->content_bytes());
  frame->read(stream);
  op->value.tag = *tag;
  op->value.from = Access::handle<Peer>(op->session);
  ++tally.messages_received;
  tally.on(session_.routes().link).received += frame->size().bytes;
  if (arrived != never) record_since(arrived, tally.latencies.delivery);
  const std::size_t bytes = frame->bytes();
  session_.succeed(*op);
  return bytes;
}

}  // namespace manyworld::detail
