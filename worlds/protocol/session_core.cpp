// SessionCore: the whole protocol of one session.
#include "protocol/session_core.hpp"

#include <algorithm>

namespace manyworld::detail {
namespace {

/// Only a copy into the program's buffers must keep their receive from failing meanwhile.
bool writes_buffers(const PlacementJob& job) {
  return job.task == PlacementJob::Task::copy && job.buffers;
}

}  // namespace

// ---- Phases

void SessionCore::attach(const PayloadRoutes& routes, std::string whereabouts) {
  state_.routes = routes;
  state_.phase = SessionState::Phase::live;
  whereabouts_ = std::move(whereabouts);
  // No send may go before the first credit, so the peer always knows the limits in time.
  const MessageSize& limits = state_.options.limits;
  state_.frames.queue(FrameType::limits, limits.bytes, limits.tensors, limits.dimensions,
                      limits.metadata_bytes);
  sender_.on_attached();
  receiver_.on_attached();
}

void SessionCore::begin_leaving(const Error& closed) {
  closed_ = closed;
  farewell_ = Farewell::leaving;
  state_.frames.queue(FrameType::leaving);
  receiver_.refuse_all(state_.error(closed.code, closed.cause));
  if (peer_leaving_) sender_.fail_queued_for_leaving_peer();
}

void SessionCore::on_peer_leaving() {
  peer_leaving_ = true;
  receiver_.credit_every_message();
  if (closed_) sender_.fail_queued_for_leaving_peer();
}

void SessionCore::say_goodbye(bool cut_short) {
  if (!live()) return end(*closed_);
  farewell_ = std::max(farewell_, Farewell::due);
  if (cut_short && farewell_ == Farewell::due) {
    state_.frames.queue(FrameType::goodbye);
    farewell_ = Farewell::queued;
  }
}

void SessionCore::lose(std::string_view cause) {
  // After its goodbye, a member expects the peer to hang up.
  if (farewell_ == Farewell::said) return end(*closed_);
  end(state_.error(Errc::peer_lost, "rank ", state_.rank, " lost: ", cause,
                   live() ? cat(" (", whereabouts_, ")") : ""));
}

void SessionCore::end(Error reason) {
  state_.end_request.reset();
  if (ended()) return;
  reason.rank = state_.rank;
  reason.peer = {};
  state_.loss = std::move(reason);
  state_.phase = SessionState::Phase::ended;
  receives_cut_off_ = receiver_.pending() != 0;
  // Until the runtime has aborted the channels, they may be using any request's memory.
  hold();
  state_.effects.raise(Effects::Signal::session_ended);
  receiver_.end();
  sender_.end();
  close_stream();
}

void SessionCore::end_as_requested() {
  Error reason = std::move(*state_.end_request);
  state_.end_request.reset();
  if (ended()) {
    // One of the messages that were left could not be delivered. Those behind it are lost too.
    receiver_.end();
    release_if_unused();
  } else if (reason.code == Errc::peer_lost) {
    lose(reason.cause);
  } else {
    end(std::move(reason));
  }
}

void SessionCore::release_hold() {
  --holds_;
  release_if_unused();
}

void SessionCore::release_if_unused() {
  if (!ended() || holds_ != 0 || reading_ || writing_) return;
  receiver_.release();
  sender_.release();
  if (std::exchange(released_, true)) return;
  state_.frames = {};
  state_.effects.raise(Effects::Signal::session_released);
}

// ---- Requests

void SessionCore::post(SendRequest& send) {
  if (ended()) return state_.fail_with_loss(send);
  sender_.post(send);
  end_if_requested();
}

void SessionCore::post(ReceiveRequest& request) { receiver_.post(request); }

void SessionCore::cancel(SendRequest& send) {
  if (!send.finished && !ended()) sender_.cancel(send, Errc::cancelled);
}

void SessionCore::cancel(ReceiveRequest& request) {
  if (!request.finished) receiver_.cancel(request, Errc::cancelled);
}

TimePoint SessionCore::expire(TimePoint now) {
  if (ended()) return never;
  const TimePoint next_receive = receiver_.expire(now);
  const TimePoint next_send = sender_.expire(now);
  end_if_requested();
  return std::min(next_receive, next_send);
}

void SessionCore::on_unread_send_failure(const Error& failure) {
  // After these, the receiver gets no later message, or the program asked for the gap.
  const Errc code = failure.code;
  if (ended() || code == Errc::cancelled || code == Errc::closed || code == Errc::peer_left) return;
  state_.request_end_for_gap(failure);
  end_if_requested();
}

bool SessionCore::begin_staging(SendRequest& send) noexcept {
  if (send.finished) return false;
  sender_.begin_staging(send);
  hold();
  return true;
}

void SessionCore::finish_staging(SendRequest& send, bool on_gpu, const Error* failure) {
  if (!ended()) sender_.finish_staging(send, on_gpu, failure);
  end_if_requested();
  release_hold();
}

bool SessionCore::begin_placement(const PlacementJob& job) {
  if (!receiver_.has_message(job.sequence)) return false;
  if (writes_buffers(job)) hold();
  return true;
}

void SessionCore::on_placed(const PlacementJob& job, Result<std::vector<Tensor>> made) {
  receiver_.on_placed(job, std::move(made));
  end_if_requested();
  if (writes_buffers(job)) release_hold();
}

void SessionCore::on_channel_transfer_finished(bool incoming, std::uint64_t offer) {
  return incoming ? receiver_.on_transfer_finished(offer) : sender_.on_transfer_finished(offer);
}

void SessionCore::close_stream() {
  stream_.close();
  stream_.fail_abandoned(reading_, writing_);
}

void SessionCore::queue_heartbeat() {
  if (live() && state_.frames.queued_bytes() == 0) state_.frames.queue(FrameType::heartbeat);
}

void SessionCore::trim() noexcept {
  receiver_.trim();
  state_.frames.trim();
}

// ---- Reading

void SessionCore::end_reading() {
  reading_ = false;
  stream_.fail_abandoned(reading_, writing_);
  if (ended()) release_if_unused();
}

void SessionCore::on_frame(const FrameHeader& header, ConstBytes body, TimePoint timed_from) {
  ByteReader fields(body);
  const bool valid = dispatch(header, fields, timed_from);
  end_if_requested();
  if (!valid || !fields.ok()) on_malformed_frame(header.type);
}

void SessionCore::on_malformed_frame(FrameType type) {
  lose(cat("it broke the protocol in a frame of type ", static_cast<std::uint32_t>(type)));
}

bool SessionCore::dispatch(const FrameHeader& header, ByteReader& body, TimePoint timed_from) {
  const bool carries_payload = header.type == FrameType::message ||
                               header.type == FrameType::data || header.type == FrameType::stream;
  if (header.payload_bytes != 0 && !carries_payload) return false;
  switch (header.type) {
    case FrameType::message:
    case FrameType::offer:
    case FrameType::data:
    case FrameType::withdraw:
    case FrameType::wanted:
    case FrameType::push:
    case FrameType::starved:
    case FrameType::returned:
      return receiver_.on_frame(header, body, timed_from);
    case FrameType::accept:
    case FrameType::done:
    case FrameType::withdrawn:
    case FrameType::declined:
    case FrameType::credit:
    case FrameType::want:
    case FrameType::unwant:
    case FrameType::limits:
    case FrameType::distant:
    case FrameType::reclaim:
      return sender_.on_frame(header.type, body);
    case FrameType::gate:
    case FrameType::room:
    case FrameType::stream:
      return stream_.on_frame(header, body);
    case FrameType::channel:
    case FrameType::roster:
    case FrameType::death_watch:
      state_.effects.runtime_frame = {header.type, body.rest()};
      state_.effects.raise(Effects::Signal::runtime_frame);
      return true;
    case FrameType::heartbeat:
      return true;
    case FrameType::evicted: {
      const std::string reason = printable(body.text());
      end(state_.error(Errc::evicted, "this member was evicted by rank ", state_.rank,
                       reason.empty() ? "" : ": ", reason));
      return true;
    }
    case FrameType::leaving:
      on_peer_leaving();
      return true;
    case FrameType::goodbye:
      end(farewell_ == Farewell::said
              ? *closed_
              : state_.error(Errc::peer_left, "rank ", state_.rank, " left the world"));
      return true;
  }
  return false;
}

// ---- Writing

bool SessionCore::load_batch(Steps steps) {
  if (farewell_ == Farewell::said) return false;
  stream_next_ = !stream_next_;
  batch_has_messages_ = farewell_ < Farewell::queued &&
                        ((stream_next_ && stream_.load_batch(steps.stream)) ||
                         sender_.load_batch(steps.message) || stream_.load_batch(steps.stream));
  if (batch_has_messages_) return true;

  FrameWriter& frames = state_.frames;
  if (farewell_ == Farewell::due && sender_.unfinished() == 0 && receiver_.pending() == 0 &&
      !receiver_.transferring()) {
    frames.queue(FrameType::goodbye);
    farewell_ = Farewell::queued;
  }
  if (frames.queued_bytes() != 0) {
    frames.load();
    return true;
  }
  if (farewell_ == Farewell::queued) {
    farewell_ = Farewell::said;
    state_.effects.raise(Effects::Signal::goodbye_written);
  }
  return false;
}

void SessionCore::on_written(std::size_t bytes) {
  state_.frames.advance(bytes);
  bytes_since_message_ = batch_has_messages_ ? 0 : bytes_since_message_ + bytes;
  if (state_.frames.batch_bytes() != 0) return;
  sender_.on_batch_written();
  stream_.on_batch_written();
}

void SessionCore::end_writing() {
  writing_ = false;
  if (live() && sender_.must_let_go_of_batch()) sender_.let_go_of_batch();
  stream_.fail_abandoned(reading_, writing_);
  if (ended()) release_if_unused();
}

// ---- Leaving

std::size_t SessionCore::undelivered_bytes(std::size_t unacknowledged) const noexcept {
  // To the kernel, the end of the stream counts as one byte too.
  const std::size_t after = bytes_since_message_ + (farewell_ == Farewell::said ? 1 : 0);
  return std::max(unacknowledged, after) - after + (batch_has_messages_ ? batch_bytes() : 0);
}

bool SessionCore::has_stalled(Duration elapsed, std::size_t unacknowledged, bool channel_busy) {
  const std::size_t undelivered = undelivered_bytes(unacknowledged);
  const bool owes = sender_.unfinished() != 0 || receiver_.pending() != 0 || undelivered != 0;
  // The receiver's watchdog ends a transfer that stalls. With nothing owed, the goodbye may still
  // be waiting for another rank.
  if (channel_busy || receiver_.transferring() || (!owes && farewell_ == Farewell::leaving)) {
    leave_progress_.restart();
    return false;
  }
  Duration limit = state_.options.transfer_timeout;
  if (!owes) limit = std::min(limit, LeaveProgress::longest_wait_for_hang_up);
  return leave_progress_.stalled_for({sender_.progress(), undelivered}, elapsed) >= limit;
}

std::string SessionCore::rest_cut_off(std::size_t unacknowledged) const {
  if (!closed_) return {};
  if (receives_cut_off_) return cat("a receive from rank ", state_.rank, " was cut off");
  if (peer_leaving_ || undelivered_bytes(unacknowledged) == 0) return {};
  return cat("the last messages to rank ", state_.rank, " may not have arrived");
}

}  // namespace manyworld::detail
