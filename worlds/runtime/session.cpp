// A session's life and its operations.
#include "worlds/runtime/session.hpp"

#include "core/access.hpp"
#include "core/memory_reserve.hpp"
#include "worlds/runtime/inbox.hpp"
#include "worlds/runtime/slot.hpp"

namespace manyworld::detail {

using namespace std::chrono_literals;

std::shared_ptr<Session> Session::make(std::shared_ptr<Slot> slot, std::uint64_t ordinal) {
  auto session = std::make_shared<Session>(std::move(slot), ordinal);
  session->timer_.emplace(*session->context_.loop,
                          weakly(session->weak_from_this(), &Session::on_timer));
  session->look_in_ = std::make_shared<Timer>(
      *session->context_.loop, weakly(session->weak_from_this(), &Session::on_look_in));
  session->weak_look_in_ = session->look_in_;
  return session;
}

Session::Session(std::shared_ptr<Slot> slot, std::uint64_t ordinal)
    : slot_(std::move(slot)),
      mutex_(slot_->mutex()),
      context_(*slot_->context()),
      tally_(slot_->tally()),
      rank_(slot_->rank()),
      ordinal_(ordinal),
      inbound_(*this, context_.settings.options.window),
      outbound_(*this) {}

void Session::attach(Connection connection) {
  const Routes chosen = context_.communicator.choose(connection.link->route(), connection.profile);
  identity_ = {
      connection.incarnation,
      connection.pid,
      connection.remote.text(),
      connection.local.host(),
      chosen,
      connection.link_reason + (chosen.host_reason.empty() ? "" : "; " + chosen.host_reason)};
  const Settings& settings = context_.settings;
  liveness_ =
      Liveness({settings.timeout, connection.timeout, settings.transfer_timeout, coarse_lag()},
               Clock::now());
  death_watch_ = std::make_unique<DeathWatch>(
      settings.options.socket_directory,
      [loop = context_.loop, job = weakly(weak_from_this(), &Session::on_death)] {
        loop->post(job);
      });
  // No send may go before the first credit, so the peer always knows the limits in time.
  const MessageSize limits = limits_of(settings.options);
  writer_.queue(FrameType::limits, limits.bytes, limits.tensors, limits.dimensions,
                limits.metadata_bytes);
  reader_ = FrameReader(max_description_bytes(limits));
  death_watch_->begin(writer_);
  link_ = std::move(connection.link);
  ++slot_->context()->resources;
  link_->start(*context_.loop, weakly(weak_from_this(), &Session::on_ready));
  state_ = State::live;
  if (settings.options.connect_early) channels_.prepare_all();
}

Peer Session::peer() {
  return identity_.incarnation == 0 ? Peer() : Access::handle<Peer>(shared_from_this());
}

Error Session::loss() {
  Error error = *loss_;
  error.peer = peer();
  return error;
}

bool Session::inbox_active() const noexcept { return context_.settings.inbox->active(); }

void Session::settle_slot(Lock& lock) { slot_->settle(lock); }

MessageSize Session::peer_limits() {
  const Lock lock(mutex_);
  return outbound_.peer_limits();
}

Work<Message> Session::receive(std::unique_ptr<RecvOp> owned) {
  RecvOp& op = *owned;
  op.session = shared_from_this();
  Work<Message> work(owned.release());
  Lock lock(mutex_);
  post(op, lock);
  return work;
}

/// Takes the session's reference to `op`. False if it has failed already.
template <class Op>
bool Session::admit(Op& op) {
  op.add_reference();
  if (op.refusal) {
    op.refusal->peer = peer();
    end_with(op, std::move(*op.refusal));
  } else if (closed_) {
    end_with(op, error(closed_->code, closed_->cause));
  }
  return !op.ended();
}

void Session::post(SendOp& op, Lock& lock) {
  if (!enqueue(op)) return;
  const bool on_socket = live() && routes().link == Route::tcp;
  if (!on_socket || !gather(op)) {
    if (outbound_.waits_for_credit()) read(lock, nullptr);
    slot_->settle(lock);
  }
  if (on_socket) burst_.returned(Clock::now());
  if (!op.ended()) wake_for_deadline(op.deadline);
}

bool Session::enqueue(SendOp& op) {
  if (op.refusal && op.refusal->code == Errc::too_large) ++tally().sends_refused;
  if (!admit(op)) return false;
  if (ended()) {
    fail_with_loss(op);
  } else {
    outbound_.post(op);
  }
  return true;
}

void Session::fail(SendOp& op, Error error) {
  slot_->on_send_failed(op, error);
  end_with(op, std::move(error));
}

void Session::post(RecvOp& op, Lock& lock) {
  if (!admit(op)) return;
  inbound_.post(op);
  slot_->settle(lock);
  if (!op.ended()) wake_for_deadline(op.deadline);
}

void Session::wake_for_deadline(TimePoint deadline) {
  if (deadline >= next_deadline_ || ended()) return;
  next_deadline_ = deadline;
  timer_->arm(deadline);
}

Error Session::unmatched_error(Errc why, const std::string& what, std::optional<Tag> tag) {
  const std::string with_tag = tag ? cat(" with tag ", *tag) : "";
  if (why == Errc::cancelled) return error(why, "the ", what, with_tag, " was cancelled");
  return error(why, "the ", what, with_tag, " timed out",
               live() || ended() ? "" : ": that rank has not connected yet, and status() says why");
}

std::size_t Session::discard(Tag tag) {
  std::size_t count = 0;
  with_lock([&] { count = inbound_.discard(tag); });
  return count;
}

void Session::cancel(SendOp& op) {
  with_lock([&] {
    if (!op.ended() && !ended()) outbound_.cancel(op, Errc::cancelled);
  });
}

void Session::cancel(RecvOp& op) {
  with_lock([&] {
    if (!op.ended()) inbound_.cancel(op, Errc::cancelled);
  });
}

bool Session::return_message(Message& message, const Provenance& provenance) {
  Lock lock(mutex_);
  if (slot_->found_spent()) return false;
  release_burst(lock);
  inbound_.put_back(std::move(message), provenance);
  slot_->revive(shared_from_this());
  slot_->settle(lock);
  return true;
}

bool Session::return_loss() {
  Lock lock(mutex_);
  if (slot_->found_spent()) return false;
  --notice.reports;
  notice.inbox_told = false;
  slot_->revive(shared_from_this());
  slot_->settle(lock);
  return true;
}

void Session::send_roster(const Roster& roster) {
  with_lock([&] {
    if (!live()) return;
    encode_roster(writer_.begin(FrameType::roster, 0), roster);
    writer_.end();
  });
}

void Session::evict(std::string_view reason) {
  constexpr std::size_t max_reason_bytes = 1024;
  reason = reason.substr(0, max_reason_bytes);
  Lock lock(mutex_);
  release_burst(lock);
  // Also if the session has ended: a member that is frozen now must not come back when it wakes.
  context_.tell_owner([incarnation = identity_.incarnation](SessionOwner& owner) {
    owner.on_eviction(incarnation);
  });
  if (live()) {
    // If this does not get through, the member learns it when the two next shake hands.
    writer_.queue(FrameType::evicted, reason);
    write(lock);
    lose(reason.empty() ? "evicted" : "evicted: " + printable(reason));
    slot_->settle(lock);
  }
}

void Session::begin_leaving(const Error& closed) {
  closed_ = closed;
  farewell_ = Farewell::leaving;
  writer_.queue(FrameType::leaving);
  inbound_.refuse_all(error(closed.code, closed.cause));
  if (peer_leaving_) outbound_.fail_queued_for_leaving_peer();
}

void Session::on_peer_leaving() {
  peer_leaving_ = true;
  inbound_.credit_every_message();
  if (closed_) outbound_.fail_queued_for_leaving_peer();
}

std::size_t Session::undelivered_bytes() const {
  if (!link_) return 0;
  // The end of the stream counts as one byte too.
  const std::size_t after = bytes_since_message_ + (farewell_ == Farewell::said ? 1 : 0);
  const std::size_t in_kernel = std::max(link_->unacknowledged_bytes(), after) - after;
  return in_kernel + (batch_has_messages_ && !writing_ ? writer_.batch_bytes() : 0);
}

bool Session::has_stalled(Duration elapsed) {
  const std::size_t undelivered = undelivered_bytes();
  const bool owes = outbound_.unfinished() != 0 || inbound_.pending() != 0 || undelivered != 0;
  // The receiver's watchdog ends a transfer that stalls. With nothing owed, the goodbye may still
  // be waiting for another rank.
  if (channels_.busy() || inbound_.transferring() || (!owes && farewell_ == Farewell::leaving)) {
    leave_progress_.restart();
    return false;
  }
  Duration limit = context_.settings.transfer_timeout;
  if (!owes) limit = std::min(limit, LeaveProgress::longest_wait_for_hang_up);
  return leave_progress_.stalled_for({outbound_.steps(), undelivered}, elapsed) >= limit;
}

void Session::say_goodbye(bool cut_short) {
  if (!live()) return end(*closed_);
  farewell_ = std::max(farewell_, Farewell::due);
  if (cut_short && farewell_ == Farewell::due) {
    writer_.queue(FrameType::goodbye);
    farewell_ = Farewell::queued;
  }
}

void Session::lose(std::string_view cause) {
  if (farewell_ == Farewell::said) return end(*closed_);
  const std::string where =
      live() ? cat(" (last heard at ", identity_.address, ", pid ", identity_.pid, ")") : "";
  end(context_.error(Errc::peer_lost, rank_, "rank ", rank_, " lost: ", cause, where));
}

void Session::end_for_gap(const Error& failure) {
  lose(cat("the session was ended so that no gap goes unseen, since a detached send failed: ",
           failure.cause));
}

void Session::end(Error error) {
  if (ended()) return;
  const auto self = shared_from_this();
  error.rank = rank_;
  error.peer = {};
  if (closed_ && inbound_.pending() != 0) {
    slot_->on_rest_cut_off(cat("a receive from rank ", rank_, " was cut off"), error);
  } else if (closed_ && !peer_leaving_ && undelivered_bytes() != 0) {
    slot_->on_rest_cut_off(cat("the last messages to rank ", rank_, " may not have arrived"),
                           error);
  }
  loss_ = std::move(error);
  state_ = State::ended;
  timer_.reset();
  burst_timer_.reset();
  look_in_.reset();
  if (std::exchange(parked_, false)) context_.settings.inbox->unpark(*this);
  channels_.abort();
  inbound_.end();
  outbound_.end();
  lane_.close();
  lane_.let_go(reading_, writing_);
  slot_->on_session_ended(self);
  release_if_idle();
}

void Session::on_channel_failed(Errc code, const std::string& cause) {
  Lock lock(mutex_);
  // The link may know a better reason, such as a goodbye.
  read(lock, nullptr);
  if (code == Errc::resource_exhausted) end(error(code, "rank ", rank_, " is cut off: ", cause));
  lose(cause);
  slot_->settle(lock);
}

void Session::retire(std::shared_ptr<void> resource) {
  Context::retire(slot_->context(), std::move(resource));
}

void Session::let_go() {
  --holds_;
  release_if_idle();
}

void Session::release_if_idle() {
  if (!ended() || holds_ != 0 || reading_ || writing_) return;
  const auto self = shared_from_this();
  inbound_.release();
  outbound_.release();
  if (!link_) return;
  link_.reset();
  if (death_watch_->has_threads()) retire(std::move(death_watch_));
  death_watch_.reset();
  reader_ = FrameReader();
  writer_ = {};
  slot_->context()->count_returned_resource();
}

std::optional<TimePoint> Session::inspect(TimePoint now, Duration late) {
  Lock lock(mutex_);
  if (!live()) return {};
  liveness_.excuse(late, now);
  const std::optional<TimePoint> pulse = link_->take_pulse();
  liveness_.looked(pulse, now);
  // If the kernel could not watch the link, a peer that pulses would otherwise never be read.
  if (pulse && !parked_) read(lock, nullptr);
  if (!live()) {
    slot_->settle(lock);
    return {};
  }
  const auto health = [&] { return liveness_.health(now, inbound_.transferring()); };
  if (health() != Liveness::Health::alive) {
    // Read before accusing. If another thread is in the middle of a read, it has the evidence.
    if (reading_) liveness_.excuse(Duration::max(), now);
    read(lock, nullptr);
  }
  if (health() == Liveness::Health::silent) {
    lose(cat("silent for ", liveness_.silence(now)));
  } else if (health() == Liveness::Health::stalled) {
    lose(cat("a transfer made no progress for ", context_.settings.transfer_timeout));
  } else if (liveness_.take_heartbeat(now) && live()) {
    if (!link_->pulse(now) && writer_.queued_bytes() == 0) writer_.queue(FrameType::heartbeat);
    warn_of_crossed_offers(now);
    context_.memory.age(now);
    refill_memory_reserve();
  }
  slot_->settle(lock);
  if (!live()) return {};
  return liveness_.next_check(inbound_.transferring());
}

void Session::warn_of_crossed_offers(TimePoint now) {
  if (warned_of_crossing_) return;
  const bool crossed = inbound_.has_unanswered_offer() && outbound_.has_unanswered_offer();
  crossed_since_ = crossed ? std::min(crossed_since_, now) : never;
  if (!crossed || now - crossed_since_ < 2s) return;
  warned_of_crossing_ = true;
  context_.write_log(
      LogLevel::warning, "large sends to and from rank ", rank_,
      " have waited for a receive in both directions for seconds; if both sides wait "
      "for their send before they receive, post the receive first");
}

}  // namespace manyworld::detail
