// A session's I/O: bounded steps that any thread may take.
#include "worlds/runtime/inbox.hpp"
#include "worlds/runtime/session.hpp"
#include "worlds/runtime/slot.hpp"

namespace manyworld::detail {
namespace {

/// Copies above this size run outside the lock.
constexpr std::size_t bulk_bytes = std::size_t{16} << 10U;
/// What each small step counts for against Link::max_step.
constexpr std::size_t step_cost = 512;

std::size_t fold_from(Link& link, Fold& fold, Bytes own) {
  const ConstBytes next = link.peek();
  const std::size_t bytes = std::min({next.size(), own.size(), bulk_bytes});
  if (bytes == 0) return 0;
  fold.take(own.data(), next.first(bytes));
  link.skip(bytes);
  return bytes;
}

}  // namespace

Poll Session::poll(const Operation& awaited) {
  Lock lock(mutex_);
  const Poll outcome = poll(lock, awaited);
  return channels_.busy() ? Poll::pointless : outcome;
}

Poll Session::poll_link(const Operation& awaited) {
  Lock lock(mutex_);
  return poll(lock, awaited);
}

[[gnu::always_inline]] inline Poll Session::poll(Lock& lock, const Operation& awaited) {
  if (!live()) return Poll::pointless;
  const std::uint64_t before = traffic_;

  const std::optional<Poll> quick = poll_at_once();
  if (quick == Poll::idle) return Poll::idle;
  if (!quick) read(lock, &awaited);
  if (traffic_ != before && !parked_) try_to_park();
  // All that the short cut can have changed is the credit that is owed.
  if (!quick || !parked_ || !inbound_.settled()) slot_->settle(lock);
  if (traffic_ == before) return Poll::idle;
  if (parked_) driven_.store(true, std::memory_order_relaxed);
  return Poll::progressed;
}

void Session::on_ready() {
  Lock lock(mutex_);
  if (!live()) return;
  const std::uint64_t before = traffic_;
  link_->acknowledge();
  read(lock, nullptr);
  rouse_for_transfer();
  // The inbox's waiter polls only parked sessions, so it cannot park this one itself.
  if (!parked_ && traffic_ != before && inbox_polled()) {
    slot_->serve_inbox();
    try_to_park();
  }
  slot_->settle(lock);
}

void Session::on_death() {
  Lock lock(mutex_);
  if (!live()) return;
  link_->note_death();
  read(lock, nullptr);
  slot_->settle(lock);
}

void Session::on_timer() {
  Lock lock(mutex_);
  const TimePoint now = Clock::now();
  read(lock, nullptr);
  release_burst(lock);
  if (now >= next_deadline_ && !ended()) {
    const TimePoint next_receive = inbound_.expire(now);
    next_deadline_ = std::min(next_receive, outbound_.expire(now));
  }
  if (!ended()) timer_->arm(next_deadline_);
  slot_->settle(lock);
}

bool Session::gather(const SendOp& op) {
  // Gathering must never be what fills the queue.
  const bool small = !op.ended() && op.inlined && !op.held &&
                     op.payload_bytes <= Outbound::max_batched_payload &&
                     outbound_.unfinished() < context_.settings.options.max_pending_sends;
  const TimePoint now = Clock::now();
  if (!burst_.gathers(small, now)) return false;
  if (!burst_timer_) {
    burst_timer_.emplace(*context_.loop, weakly(weak_from_this(), &Session::on_burst_over));
  }
  burst_timer_->arm(now + Burst::max_delay);
  return true;
}

void Session::on_burst_over() {
  Lock lock(mutex_);
  slot_->settle(lock);
}

void Session::read(Lock& lock, const Operation* awaited) {
  if (reading_ || !live()) return;
  reading_ = true;
  std::size_t spent = 0;
  try {
    while (live() && spent < Link::max_step) {
      const std::size_t moved = read_step(lock);
      if (moved == 0) break;
      spent += std::max(moved, step_cost);
      if (awaited == nullptr) continue;
      slot_->serve_inbox();
      if (awaited->ended()) break;
    }
  } catch (const std::exception& failure) {
    end(error(Errc::resource_exhausted, "cannot take a message from rank ", rank_, ": ",
              failure.what()));
  }
  reading_ = false;
  lane_.let_go(reading_, writing_);
  if (spent != 0) liveness_.heard(coarse_now());
  if (live()) {
    if (const std::optional<std::string> reason = link_->end_reason()) lose(*reason);
  }
  if (ended()) release_if_idle();
}

/// Returns the payload bytes that it read, 1 for anything else, and 0 if the link is dry.
std::size_t Session::read_step(Lock& lock) {
  const Bytes streamed = lane_.payload_space();
  if (const Bytes space = streamed.empty() ? inbound_.payload_space() : streamed; !space.empty()) {
    const auto copy = [&] { return link_->read(space); };
    Fold* fold = lane_.fold();
    const std::size_t bytes = fold != nullptr             ? fold_from(*link_, *fold, space)
                              : space.size() > bulk_bytes ? lock.unlocked(copy)
                                                          : copy();
    if (bytes == 0 || !live()) return 0;
    ++traffic_;
    if (streamed.empty()) {
      inbound_.on_payload(bytes);
    } else {
      lane_.on_payload(bytes);
    }
    return bytes;
  }
  const FrameReader::Step step = reader_.read_from(*link_);
  if (step == FrameReader::Step::dry) return 0;
  if (step == FrameReader::Step::partial) return bulk_bytes;
  ByteReader body(step == FrameReader::Step::complete ? reader_.body() : ConstBytes());
  if (step == FrameReader::Step::malformed || !on_frame(reader_.header(), body) || !body.ok()) {
    lose(cat("it broke the protocol in a frame of type ",
             static_cast<std::uint32_t>(reader_.header().type)));
  }
  return 1;
}

bool Session::on_frame(const FrameHeader& header, ByteReader& body) {
  const bool carries_payload = header.type == FrameType::message ||
                               header.type == FrameType::data || header.type == FrameType::stream;
  if (header.payload_bytes != 0 && !carries_payload) return false;
  if (header.type != FrameType::heartbeat) ++traffic_;
  switch (header.type) {
    case FrameType::message:
    case FrameType::offer:
    case FrameType::data:
    case FrameType::withdraw:
    case FrameType::wanted:
      return inbound_.on_frame(header, body);
    case FrameType::accept:
    case FrameType::done:
    case FrameType::withdrawn:
    case FrameType::declined:
    case FrameType::credit:
    case FrameType::want:
    case FrameType::unwant:
    case FrameType::limits:
      return outbound_.on_frame(header.type, body);
    case FrameType::gate:
    case FrameType::room:
    case FrameType::stream:
      return lane_.on_frame(header, body);
    case FrameType::death_watch:
      return death_watch_->on_frame(body, writer_);
    case FrameType::heartbeat:
      return true;
    case FrameType::channel:
      return channels_.on_frame(body);
    case FrameType::roster: {
      std::optional<Roster> roster = decode_roster(body, context_.settings.options.size);
      if (rank_ != 0 || !roster) return false;
      context_.tell_owner(
          [news = std::move(*roster)](SessionOwner& owner) { owner.on_roster(news); });
      return true;
    }
    case FrameType::evicted: {
      const std::string reason = printable(body.text());
      end(error(Errc::evicted, "this member was evicted by rank ", rank_,
                reason.empty() ? "" : ": ", reason));
      return true;
    }
    case FrameType::leaving:
      on_peer_leaving();
      return true;
    case FrameType::goodbye:
      end(farewell_ == Farewell::said ? *closed_
                                      : error(Errc::peer_left, "rank ", rank_, " left the world"));
      return true;
  }
  return false;
}

void Session::flush(Lock& lock, const Backlog& leftovers) {
  if (!live()) return;
  lane_.let_go(reading_, writing_);
  if (!inbound_.settled()) inbound_.settle(leftovers);
  outbound_.settle();
  if (!nothing_to_write()) write(lock);
  if (live() && !parked_) link_->arm(!reading_, more_to_write_ && !writing_);
}

bool Session::load_batch() {
  if (farewell_ == Farewell::said) return false;
  lane_next_ = !lane_next_;
  // The control thread takes short steps, since other worlds wait for it.
  const std::size_t step =
      parked_ && routes().link == Route::tcp ? Link::max_socket_write : Link::max_step;
  batch_has_messages_ =
      farewell_ < Farewell::queued &&
      ((lane_next_ && lane_.load(writer_)) || outbound_.load(writer_, step) || lane_.load(writer_));
  if (batch_has_messages_) {
    ++traffic_;
    return true;
  }
  if (farewell_ == Farewell::due && outbound_.unfinished() == 0 && inbound_.pending() == 0 &&
      !inbound_.transferring()) {
    writer_.queue(FrameType::goodbye);
    farewell_ = Farewell::queued;
  }
  if (writer_.queued_bytes() != 0) {
    writer_.load();
    return true;
  }
  if (farewell_ == Farewell::queued) {
    farewell_ = Farewell::said;
    link_->shut_down_writing();
  }
  return false;
}

void Session::write(Lock& lock) {
  if (writing_ || !live()) return;
  writing_ = true;
  burst_.released();
  std::size_t spent = 0;
  try {
    while ((more_to_write_ = writer_.batch_bytes() != 0 || load_batch())) {
      if (spent >= Link::max_step) break;
      const auto copy = [&] { return writer_.write_to(*link_); };
      const bool bulk = writer_.batch_bytes() > bulk_bytes;
      const std::size_t bytes = bulk ? lock.unlocked(copy) : copy();
      // A peer may have read all of the batch, and left, before this thread had the lock again.
      if (!live() && writer_.batch_bytes() == 0) outbound_.on_written();
      if (bytes == 0 || !live()) break;
      bytes_since_message_ = batch_has_messages_ ? 0 : bytes_since_message_ + bytes;
      traffic_ += bulk ? 1 : 0;
      spent += std::max(bytes, step_cost);
      if (writer_.batch_bytes() != 0) continue;
      outbound_.on_written();
      lane_.on_written();
    }
    if (live() && outbound_.batch_must_let_go()) outbound_.let_go_of_batch();
  } catch (const std::exception& failure) {
    end(error(Errc::resource_exhausted, "cannot write to rank ", rank_, ": ", failure.what()));
  }
  writing_ = false;
  lane_.let_go(reading_, writing_);
  if (ended()) release_if_idle();
}

}  // namespace manyworld::detail
