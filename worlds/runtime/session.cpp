// Session: the runtime around one SessionCore.
#include "worlds/runtime/session.hpp"

#include "core/access.hpp"
#include "core/memory_reserve.hpp"
#include "worlds/runtime/inbox.hpp"
#include "worlds/runtime/receive_placement.hpp"
#include "worlds/runtime/send_staging.hpp"
#include "worlds/runtime/slot.hpp"

namespace manyworld::detail {

using namespace std::chrono_literals;
using Signal = Effects::Signal;

namespace {

bool has_just_finished(const Effects& effects, const Operation& transfer) {
  const Request* last = effects.finished.last();
  return last != nullptr && last->kind == Request::Kind::stream_transfer &&
         static_cast<const StreamOp*>(last) == &transfer;
}

}  // namespace

std::shared_ptr<Session> Session::make(Home home, std::uint64_t ordinal) {
  auto session = std::make_shared<Session>(std::move(home), ordinal);
  session->parking_.start(session, weakly(session->weak_from_this(), &Session::on_idle_check));
  return session;
}

Session::Session(Home home, std::uint64_t ordinal)
    : slot_(std::move(home.slot)),
      context_(std::move(home.context)),
      rank_(home.rank),
      ordinal_(ordinal),
      counters_(home.counters),
      latencies_(home.latencies),
      core_(context_->session_options, rank_, effects_, counters_),
      driver_(core_, latencies_),
      prefetcher_(core_, *context_->budget),
      channel_attempts_(*this, context_, core_, channels_, liveness_) {}

Peer Session::peer() {
  return identity_.incarnation == 0 ? Peer() : Access::handle<Peer>(shared_from_this());
}

Error Session::loss() {
  Error error = *loss_;
  error.peer = peer();
  return error;
}

template <class F>
void Session::transact(F&& input) {
  slot_->transact(this, [&](BareLock& lock) MW_UNDER_SLOT_LOCK {
    // Nothing that the program does after a send may overtake it.
    if (burst_.gathered() != 0) slot_->catch_up(*this, lock);
    if constexpr (std::is_invocable_v<F, BareLock&>) {
      input(lock);
    } else {
      input();
    }
  });
}

// ---- For Peer and the world

[[gnu::flatten]] Work<void> Session::send(std::span<const Tensor> tensors,
                                          const SendOptions& options) {
  if (PlainFrame::fits(options.metadata, tensors)) {
    const PlainFrame frame(options.metadata, tensors[0]);
    const auto send_at_once = [&]() MW_UNDER_SLOT_LOCK {
      return driver_.send_at_once(frame, options.tag);
    };
    if (slot_->locked(send_at_once)) return sent_work(*context_);
  }
  return post(tensors, options);
}

[[gnu::noinline]] Work<void> Session::post(std::span<const Tensor> tensors,
                                           const SendOptions& options) {
  auto& op = *new SendOp(*context_, rank_, tensors, options);
  op.session = shared_from_this();
  Work<void> work(&op);
  if (op.strided) op.pack(*context_, rank_, peer_limits());
  slot_->transact(this, [&](BareLock& lock) MW_UNDER_SLOT_LOCK {
    slot_->count_refusal(op);
    return post(op, lock);
  });
  return work;
}

Work<Message> Session::receive(std::unique_ptr<RecvOp> owned) {
  RecvOp& op = *owned;
  op.session = shared_from_this();
  Work<Message> work(owned.release());
  slot_->transact(this, [&](BareLock& /*lock*/) MW_UNDER_SLOT_LOCK { post(op); });
  return work;
}

std::size_t Session::discard(Tag tag) {
  std::size_t count = 0;
  transact([&]() MW_UNDER_SLOT_LOCK { count = core_.discard(tag); });
  return count;
}

void Session::evict(std::string_view reason) {
  constexpr std::size_t max_reason_bytes = 1024;
  reason = reason.substr(0, max_reason_bytes);
  transact([&](BareLock& lock) MW_UNDER_SLOT_LOCK {
    // Also if the session has ended: a member that is frozen now must not come back when it wakes.
    context_->tell_owner([incarnation = identity_.incarnation](SessionOwner& owner) {
      owner.on_eviction(incarnation);
    });
    if (!core_.live()) return;
    // If this does not get through, the member learns it when the two next shake hands.
    core_.queue_frame(FrameType::evicted, [&](ByteWriter& body) { body.put(reason); });
    write(lock);
    core_.lose(reason.empty() ? "evicted" : "evicted: " + printable(reason));
  });
}

void Session::end_as_lost(std::string_view cause) {
  transact([&]() MW_UNDER_SLOT_LOCK { core_.lose(cause); });
}

void Session::send_roster(const Roster& roster) {
  transact([&]() MW_UNDER_SLOT_LOCK {
    core_.queue_frame(FrameType::roster, [&](ByteWriter& body) { encode_roster(body, roster); });
  });
}

MessageSize Session::peer_limits() {
  return slot_->locked([&]() MW_UNDER_SLOT_LOCK { return core_.peer_limits(); });
}

std::optional<TimePoint> Session::inspect(TimePoint now, Duration late) {
  std::optional<TimePoint> next_check;
  slot_->transact(this, [&](BareLock& lock) MW_UNDER_SLOT_LOCK {
    if (core_.live()) check_liveness(lock, now, late);
    if (core_.live()) next_check = liveness_.next_check(core_.receiving_large());
  });
  return next_check;
}

// ---- For Works

Poll Session::poll(const Request* awaited) { return poll(awaited, nullptr); }
Poll Session::poll_link(const Operation& awaited) { return poll(nullptr, &awaited); }

[[gnu::flatten]] Poll Session::poll(const Request* request, const Operation* collective) {
  const auto complete = [&](ReceiveRequest& received) MW_UNDER_SLOT_LOCK {
    slot_->complete_at_once(static_cast<RecvOp&>(received));
  };
  const auto hand_over = [&](auto&& fill) MW_THREAD_SAFETY(no_thread_safety_analysis) {
    return slot_->hand_over_at_once(fill);
  };
  Poll outcome = Poll::pointless;
  slot_->transact(nullptr, [&](BareLock& lock) MW_UNDER_SLOT_LOCK {
    if (!core_.live()) return false;
    const ShortCut short_cut = driver_.receive_at_once(complete, hand_over);
    bool progressed = short_cut == ShortCut::received;
    if (progressed) liveness_.heard(coarse_now());
    // All that the short cut can have changed is the credit that is owed.
    if (short_cut == ShortCut::not_possible ||
        (progressed && !(parking_.parked() && core_.flow_idle()))) {
      progressed = poll_the_long_way(
          lock, {request, collective, request == nullptr && collective == nullptr}, progressed);
    }
    if (progressed && parking_.parked()) parking_.on_polled();
    if (collective != nullptr) parking_.on_collective_polled();
    if (collective != nullptr || !channels_.busy())
      outcome = progressed ? Poll::progressed : Poll::idle;
    return false;
  });
  return outcome;
}

[[gnu::noinline]] bool Session::poll_the_long_way(BareLock& lock, const ReadUntil& until,
                                                  bool has_read) {
  const std::uint64_t before = driver_.traffic();
  if (!has_read) read(lock, until);
  if ((has_read || driver_.traffic() != before) && !parking_.parked()) try_to_park();
  slot_->make_progress(this, lock);
  return has_read || driver_.traffic() != before;
}

void Session::mark_sleeping(Operation& op, const Request& request, PostedOp& posted) {
  transact([&]() MW_UNDER_SLOT_LOCK {
    if (!request.finished) parking_.add_sleeper(op, posted);
  });
}

void Session::unpark() {
  transact([&]() MW_UNDER_SLOT_LOCK { parking_.unpark(); });
}

void Session::cancel(SendOp& op) {
  transact([&]() MW_UNDER_SLOT_LOCK { core_.cancel(op); });
}

void Session::cancel(RecvOp& op) {
  transact([&]() MW_UNDER_SLOT_LOCK { core_.cancel(op); });
}

// ---- Dropped Works

void Session::on_work_dropped(SendOp& op) {
  transact([&]() MW_UNDER_SLOT_LOCK { slot_->on_dropped(op); });
}

bool Session::switch_to_copies(SendOp& op, Result<std::vector<Tensor>>& copies) {
  bool switched = false;
  transact([&]() MW_UNDER_SLOT_LOCK {
    if (!copies && !op.finished && !op.moved) core_.on_unread_send_failure(copies.error());
    switched = op.finished || op.moved || (copies && core_.let_go_of_tensors(op));
    if (switched && copies && !op.finished) op.swap_tensors(*copies);
    if (!switched) parking_.unpark();
  });
  return switched;
}

BufferUse Session::on_work_dropped(RecvOp& op, bool detached, std::vector<TensorSpec>& specs) {
  BufferUse use = BufferUse::none;
  transact([&]() MW_UNDER_SLOT_LOCK {
    slot_->on_dropped(op);
    if (detached) return;
    if (!op.finished && op.into && op.matched) {
      specs = core_.specs_of(op);
      use = try_to_free_buffers(op);
    } else if (!op.finished) {
      core_.withdraw(op);
    } else if (op.failure() == nullptr && !op.into) {
      core_.put_back(std::move(op.value), op.provenance);
      slot_->warn_if_out_of_reach();
    }
  });
  return use;
}

BufferUse Session::free_buffers(RecvOp& op) {
  BufferUse use = BufferUse::none;
  transact([&]() MW_UNDER_SLOT_LOCK { use = try_to_free_buffers(op); });
  return use;
}

BufferUse Session::try_to_free_buffers(RecvOp& op) {
  if (op.finished && op.failure() != nullptr) return BufferUse::none;
  // If it has succeeded since it was dropped, the program has not seen its message.
  const BufferUse use = op.finished && !core_.reading() ? BufferUse::movable : core_.buffer_use(op);
  if (use == BufferUse::none) core_.withdraw_into(op, {});
  if (use == BufferUse::movable) core_.pause_reading();
  if (use == BufferUse::busy) parking_.unpark();
  return use;
}

void Session::replace_buffers(RecvOp& op, Result<std::vector<Tensor>> copies,
                              std::vector<TensorSpec> specs) {
  transact([&]() MW_UNDER_SLOT_LOCK {
    if (!copies) {
      core_.lose(cat("there was no memory to keep the message of a dropped recv_into: ",
                     copies.error().cause));
    } else if (!op.finished) {
      core_.withdraw_into(op, std::move(*copies));
    } else if (op.failure() == nullptr) {
      op.value.tensors = std::move(*copies);
      core_.put_back_copies(std::move(op.value), op.provenance, std::move(specs));
    }
    core_.end_reading();
  });
}

bool Session::return_message(Message& message, const Provenance& provenance) {
  bool returned = false;
  transact([&]() MW_UNDER_SLOT_LOCK {
    returned = slot_->inbox_can_reach(*this);
    if (returned) core_.put_back(std::move(message), provenance);
  });
  return returned;
}

bool Session::return_loss() {
  bool returned = false;
  transact([&]() MW_UNDER_SLOT_LOCK { returned = slot_->withdraw_inbox_report(*this); });
  return returned;
}

// ---- For workers

bool Session::begin_staging(SendOp& op) {
  return slot_->locked([&]() MW_UNDER_SLOT_LOCK { return core_.begin_staging(op); });
}

void Session::finish_staging(SendOp& op, Device side, Result<std::vector<Tensor>> payload) {
  transact([&]() MW_UNDER_SLOT_LOCK {
    if (payload) op.replace_payload(std::move(*payload));
    core_.finish_staging(op, side.type != DeviceType::cpu, payload ? nullptr : &payload.error());
  });
}

bool Session::begin_placement(const PlacementJob& job) {
  return slot_->locked([&]() MW_UNDER_SLOT_LOCK { return core_.begin_placement(job); });
}

void Session::finish_placement(const PlacementJob& job, Result<std::vector<Tensor>> made) {
  transact([&]() MW_UNDER_SLOT_LOCK { core_.on_placed(job, std::move(made)); });
}

// ---- For the inbox's FetchQueue

FetchOutcome Session::fetch_in_turn(bool may_overdraw) {
  FetchOutcome outcome{FetchOutcome::Kind::served};
  transact([&]() MW_UNDER_SLOT_LOCK {
    waits_to_fetch_ = false;
    if (core_.live()) outcome = prefetcher_.fetch_in_turn(slot_->leftovers(), may_overdraw);
    outcome.distant = core_.distant();
    waits_to_fetch_ = outcome.kind == FetchOutcome::Kind::refused;
  });
  return outcome;
}

std::optional<std::uint64_t> Session::progress_of(std::uint64_t sequence) {
  return slot_->locked([&]() MW_UNDER_SLOT_LOCK {
    return core_.is_queued(sequence) ? std::optional(transfer_moves_) : std::nullopt;
  });
}

// ---- For channels

void Session::send_channel_control(ChannelId id, ConstBytes bytes) {
  transact([&]() MW_UNDER_SLOT_LOCK { channel_attempts_.send_control(id, bytes); });
}

void Session::on_channel_connected(ChannelId id) {
  transact([&]() MW_UNDER_SLOT_LOCK { channel_attempts_.on_connected(id); });
}

void Session::on_channel_postponed(ChannelId id) {
  transact([&]() MW_UNDER_SLOT_LOCK { channel_attempts_.on_postponed(id); });
}

void Session::on_channel_progressed() {
  transact([&]() MW_UNDER_SLOT_LOCK { on_transfer_moved(); });
}

void Session::on_channel_finished(Direction direction, std::uint64_t offer) {
  transact([&]() MW_UNDER_SLOT_LOCK {
    if (!core_.live()) return;
    channels_.on_transfer_finished();
    core_.on_channel_transfer_finished(direction == Direction::incoming, offer);
  });
}

void Session::on_channel_failed(ChannelId id, Errc code, const std::string& cause) {
  transact([&](BareLock& lock) MW_UNDER_SLOT_LOCK {
    // The link may know a better reason, such as a goodbye.
    read(lock, {});
    channel_attempts_.on_failed(id, code, cause);
  });
}

void Session::on_channel_released() {
  transact([&]() MW_UNDER_SLOT_LOCK { core_.release_hold(); });
}

// ---- For collectives

void Session::listen_for_gate_notes(Job on_notes) {
  transact([&]() MW_UNDER_SLOT_LOCK { on_gate_notes_ = std::move(on_notes); });
}

void Session::take_gate_notes(ByteWriter& notes) {
  slot_->locked([&]() MW_UNDER_SLOT_LOCK {
    core_.take_gate_notes(notes);
    has_gate_notes_.store(false, std::memory_order_relaxed);
  });
}

[[gnu::noinline]] void Session::send_gate_note(const GateNote& note) {
  transact([&]() MW_UNDER_SLOT_LOCK {
    core_.queue_frame(FrameType::gate, [&](ByteWriter& body) { encode_gate_note(body, note); });
  });
}

[[gnu::flatten]] void Session::send_entry(const EntryFrame& frame, ConstBytes payload) {
  const auto send_at_once = [&]()
                                MW_UNDER_SLOT_LOCK { return driver_.send_at_once(frame, payload); };
  if (!slot_->locked(send_at_once)) send_gate_note(frame.note(payload));
}

[[gnu::flatten]] ShortCut Session::receive_entry_at_once(const EntryFrame& frame, Bytes payload,
                                                         std::size_t sent_bytes) {
  return slot_->locked([&]() MW_UNDER_SLOT_LOCK {
    // Only the long way parks a session, and earlier notes must be taken first.
    if (!core_.live() || !idle() || has_gate_notes()) return ShortCut::not_possible;
    const ShortCut outcome = driver_.receive_at_once(frame, payload);
    if (outcome != ShortCut::received) return outcome;
    liveness_.heard(coarse_now());
    parking_.on_polled();
    counters_.on(routes().link).sent += sent_bytes;
    counters_.on(routes().link).received += payload.size();
    return outcome;
  });
}

void Session::open_stream(std::uint64_t epoch) {
  transact([&]() MW_UNDER_SLOT_LOCK { core_.open_stream(epoch); });
}

void Session::close_stream() {
  transact([&]() MW_UNDER_SLOT_LOCK { core_.close_stream(); });
}

void Session::send_on_stream(std::uint64_t epoch, StreamOp& op) {
  op.add_reference();
  transact([&]() MW_UNDER_SLOT_LOCK { core_.send_on_stream(epoch, op); });
}

void Session::receive_on_stream(std::uint64_t epoch, StreamOp& op) {
  op.add_reference();
  transact([&]() MW_UNDER_SLOT_LOCK { core_.receive_on_stream(epoch, op); });
}

void Session::report_loss() {
  transact([&]() MW_UNDER_SLOT_LOCK { slot_->add_collective_report(*this); });
}

void Session::withdraw_loss_report() {
  transact([&]() MW_UNDER_SLOT_LOCK { slot_->withdraw_report(*this); });
}

void Session::count_collective_bytes(Route route, RouteBytes bytes) {
  slot_->locked([&]() MW_UNDER_SLOT_LOCK {
    counters_.on(route).sent += bytes.sent;
    counters_.on(route).received += bytes.received;
  });
}

// ---- The control thread's calls

void Session::on_link_ready() {
  slot_->transact(this, [&](BareLock& lock) MW_UNDER_SLOT_LOCK {
    if (!core_.live()) return;
    const std::uint64_t before = driver_.traffic();
    driver_.acknowledge();
    read(lock, {});
    // First, so that a thread whose operation has just ended no longer counts as sleeping.
    slot_->absorb(*this);
    if (!core_.live() || parking_.parked()) return;
    // The control thread serves every world, and so should not be the one to copy large payloads.
    const bool large = (core_.receiving_large() || core_.sending_large()) && !channels_.busy();
    if (large && parking_.wake_lone_sleeper(core_.receiving_large())) try_to_park();
    // A thread in `recv_any` polls only parked sessions, so it cannot park this one itself. Nor can
    // one in a collective that shares its core, since this thread always gets to the link first.
    if (!parking_.parked() && driver_.traffic() != before &&
        (parking_.inbox_polled() || parking_.collective_polled())) {
      slot_->serve_inbox();
      try_to_park();
    }
  });
}

void Session::on_peer_died() {
  slot_->transact(this, [&](BareLock& lock) MW_UNDER_SLOT_LOCK {
    if (!core_.live()) return;
    driver_.on_peer_died();
    read(lock, {});
  });
}

void Session::on_deadline() {
  const TimePoint now = Clock::now();
  transact([&](BareLock& lock) MW_UNDER_SLOT_LOCK {
    // A message that has come in time wins over the deadline.
    read(lock, {});
    next_deadline_ = never;
    wake_for_deadline(core_.expire(now));
  });
}

void Session::on_idle_check() {
  if (parking_.polled_since_last_check()) return;
  slot_->transact(this, [&](BareLock& /*lock*/) MW_UNDER_SLOT_LOCK { parking_.unpark(); });
}

void Session::on_burst_over() {
  transact([]() {});
}

// ---- Posting

void Session::attach(Connection connection) {
  const Settings& settings = context_->settings;
  const Routes chosen = context_->communicator.choose(connection.link->route(), connection.profile);
  identity_ = {
      connection.incarnation,
      connection.pid,
      connection.remote.text(),
      connection.is_local && chosen.same_network ? "127.0.0.1" : connection.local.host(),
      chosen,
      connection.link_reason + (chosen.host_reason.empty() ? "" : "; " + chosen.host_reason),
      connection.encrypted,
      connection.is_local};
  liveness_ =
      Liveness({settings.timeout, connection.timeout, settings.transfer_timeout, coarse_lag()},
               Clock::now());
  connection.link->set_patience(
      std::max({settings.timeout, connection.timeout, settings.transfer_timeout}));
  if (!connection.is_direct) {
    process_heard_ = context_->peer_processes->last_heard(connection.process_key);
  }
  death_watch_ = std::make_unique<DeathWatch>(
      settings.options.socket_directory,
      [loop = context_->loop, job = weakly(weak_from_this(), &Session::on_peer_died)] {
        loop->post(job);
      });
  ++context_->resources;
  driver_.start(std::move(connection.link), context_->session_options.limits, *context_->loop,
                weakly(weak_from_this(), &Session::on_link_ready));

  const PayloadRoutes payload_routes{chosen.link, chosen.host, chosen.gpu.route,
                                     !connection.is_direct};
  channels_.use_routes(payload_routes, chosen.gpu.on_trial);
  core_.attach(payload_routes, cat("last heard at ", identity_.address, ", pid ", identity_.pid));
  core_.queue_frame(FrameType::death_watch, &DeathWatch::write_first_step);
  phase_ = SessionState::Phase::live;
  if (!settings.options.connect_early) return;
  channel_attempts_.start(chosen.host);
  if (chosen.gpu.route) channel_attempts_.start(*chosen.gpu.route);
}

template <class Op>
bool Session::admit(Op& op) {
  const std::optional<Error>& closed = core_.closed();
  if (!op.refusal && !closed) {
    op.add_reference();
    return true;
  }
  Error error =
      op.refusal ? std::move(*op.refusal) : context_->error(closed->code, rank_, closed->cause);
  error.peer = peer();
  // No other thread knows of it yet, so it needs no Outbox.
  op.finished = true;
  op.fail(std::move(error));
  return false;
}

bool Session::enqueue(SendOp& op) {
  if (!admit(op)) return false;
  if (op.size.bytes <= context_->session_options.inline_limit && !op.held) {
    op.timed_as = &Latencies::small_send;
    const TimePoint sampled = latencies_.start_small_send();
    op.started = sampled == never ? never : std::min(op.started, sampled);
  } else if (op.started == never) {
    op.started = Clock::now();
  }
  core_.post(op);
  if (!op.finished) wake_for_deadline(op.deadline);
  return true;
}

bool Session::post(SendOp& op, BareLock& lock) {
  if (!enqueue(op)) return false;
  const bool on_socket = core_.live() && routes().link == Route::tcp;
  if (on_socket && gather(op)) {
    burst_.returned(Clock::now());
    return false;
  }
  if (core_.waits_for_credit()) read(lock, {});
  if (!on_socket) return true;
  write(lock);
  burst_.returned(Clock::now());
  return true;
}

void Session::post(RecvOp& op) {
  if (!admit(op)) return;
  core_.post(op);
  if (!op.finished) wake_for_deadline(op.deadline);
}

bool Session::gather(const SendOp& op) {
  // Gathering must never be what fills the queue.
  const bool small = !op.finished && op.inlined && !op.held &&
                     op.size.bytes <= Sender::max_batched_payload && core_.has_room_for_sends();
  const TimePoint now = Clock::now();
  if (!burst_.gathers(small, now)) return false;
  if (!burst_timer_) {
    burst_timer_.emplace(*context_->loop, weakly(weak_from_this(), &Session::on_burst_over));
  }
  burst_timer_->arm(now + Burst::max_delay);
  return true;
}

void Session::wake_for_deadline(TimePoint deadline) {
  if (deadline >= next_deadline_ || core_.ended()) return;
  if (!deadline_timer_) {
    deadline_timer_.emplace(*context_->loop, weakly(weak_from_this(), &Session::on_deadline));
  }
  next_deadline_ = deadline;
  deadline_timer_->arm(deadline);
}

// ---- I/O

void Session::read(BareLock& lock, const ReadUntil& until) {
  if (!core_.begin_reading()) return;
  const std::uint64_t messages_before = counters_.messages_received;
  std::size_t spent = 0;
  try {
    while (core_.live() && spent < Link::max_step) {
      const std::size_t moved = driver_.read_step(lock);
      if (moved == 0) break;
      spent += std::max(moved, LinkDriver::least_step_cost);
      // A header may have asked for the memory that the next step reads into.
      if (effects_.has_signals()) {
        if (effects_.take(Signal::runtime_frame)) on_runtime_frame(lock);
        carry_out_effects();
      }
      if (until.finished != nullptr && until.finished->finished) break;
      if (until.message_arrived && counters_.messages_received != messages_before) break;
      if (until.transferred != nullptr && has_just_finished(effects_, *until.transferred)) break;
    }
  } catch (...) {
    core_.end_reading();
    throw;
  }
  if (spent != 0) liveness_.heard(coarse_now());
  driver_.check_for_end();
  core_.end_reading();
}

void Session::on_runtime_frame(BareLock& lock) {
  const auto [type, bytes] = effects_.runtime_frame;
  ByteReader body(bytes);
  bool valid = false;
  if (type == FrameType::channel) {
    valid = channel_attempts_.on_frame(body);
  } else if (type == FrameType::death_watch) {
    valid = on_death_watch_frame(lock, body);
  } else if (type == FrameType::roster) {
    std::optional<Roster> roster = decode_roster(body, context_->settings.options.size);
    valid = roster && rank_ == 0;
    if (valid) {
      context_->tell_owner(
          [news = std::move(*roster)](SessionOwner& owner) { owner.on_roster(news); });
    }
  }
  if (!valid || !body.ok()) core_.on_malformed_frame(type);
}

// A step can start a thread, so it runs outside the lock. The session is not released meanwhile,
// since this thread is still reading.
bool Session::on_death_watch_frame(BareLock& lock, ByteReader& body) {
  std::unique_ptr<DeathWatch> watch = std::move(death_watch_);
  ByteWriter answer;
  const bool valid = lock.unlocked([&] { return watch->on_step(body, answer); });
  death_watch_ = std::move(watch);
  if (answer.size() != 0) {
    core_.queue_frame(FrameType::death_watch, [&](ByteWriter& frame) {
      frame.put_raw(answer.bytes().data(), answer.size());
    });
  }
  return valid;
}

void Session::write(BareLock& lock) {
  if (core_.writing()) return;
  burst_.released();
  driver_.write(lock, parking_.parked());
}

void Session::flush(BareLock& lock, const Backlog& leftovers, bool fetch_ahead) {
  if (!core_.live()) return;
  if (fetch_ahead) core_.expect_inbox();
  if (!core_.flow_idle()) update_flow(leftovers, fetch_ahead);
  if (effects_.has_signals()) carry_out_effects();
  if (!core_.nothing_to_write()) write(lock);
  if (core_.live() && !parking_.parked()) driver_.arm();
}

void Session::update_flow(const Backlog& leftovers, bool fetch_ahead) {
  FetchQueue& queue = context_->settings.inbox->fetch_queue();
  if (fetch_ahead && !waits_to_fetch_ && prefetcher_.fetch_ahead(leftovers, !queue.empty())) {
    queue.join(weak_from_this());
    waits_to_fetch_ = true;
  }
  prefetcher_.grow_window(leftovers);
  core_.update_flow(leftovers);
}

void Session::try_to_park() {
  if (core_.live() && parking_.park()) driver_.disarm();
}

void Session::check_liveness(BareLock& lock, TimePoint now, Duration late) {
  using Health = Liveness::Health;
  const std::optional<TimePoint> pulse = driver_.take_pulse();
  liveness_.looked(pulse, now);
  // After that, since the pulse may be from before this process was paused.
  liveness_.excuse(late, now);
  // If the kernel could not watch the link, a peer that pulses would otherwise never be read.
  if (pulse && !parking_.parked()) read(lock, {});
  if (process_heard_) {
    *process_heard_ = std::max(*process_heard_, liveness_.last_heard());
    const auto path = liveness_.overdue(now) ? driver_.report_on_path() : std::nullopt;
    if (path) liveness_.saw_path(*path, *process_heard_, now);
  }
  // What a transfer on the link waits for, such as its accept, may be behind other bytes.
  if (core_.receiving_large() && !channels_.busy()) liveness_.saw_link(driver_.progress(), now);
  if (liveness_.health(now, core_.receiving_large()) != Health::alive) {
    // Read before accusing. If another thread is in the middle of a read, it has the evidence.
    if (core_.reading()) liveness_.excuse(Duration::max(), now);
    read(lock, {});
  }
  if (!core_.live()) return;

  const Health health = liveness_.health(now, core_.receiving_large());
  if (health == Health::silent) {
    core_.lose(cat("silent for ", liveness_.silence(now)));
  } else if (health == Health::stalled) {
    core_.lose(cat("a transfer made no progress for ", context_->settings.transfer_timeout));
  } else if (liveness_.take_heartbeat(now)) {
    driver_.send_heartbeat(now);
    keep_house(now);
  }
}

void Session::keep_house(TimePoint now) {
  warn_of_crossed_offers(now);
  channel_attempts_.review(now);
  context_->warn_if_callbacks_are_jammed(now);
  prefetcher_.review_window(now);
  if (!core_.reading() && !core_.writing() &&
      pause_detector_.has_just_paused(driver_.traffic(), now)) {
    driver_.trim();
  }
  refill_memory_reserve();
}

void Session::warn_of_crossed_offers(TimePoint now) {
  if (warned_of_crossed_offers_) return;
  offers_crossed_since_ = core_.offers_crossed() ? std::min(offers_crossed_since_, now) : never;
  if (now < later(offers_crossed_since_, 2s)) return;
  warned_of_crossed_offers_ = true;
  context_->write_log(
      LogLevel::warning, "large sends to and from rank ", rank_,
      " have waited for a receive in both directions for seconds; if both sides wait "
      "for their send before they receive, post the receive first");
}

// ---- Effects

// Carrying one out can be an input to the core, which can raise more.
void Session::carry_out_effects() {
  while (effects_.has_signals()) {
    if (effects_.take(Signal::transfer_moved)) on_transfer_moved();
    if (effects_.take(Signal::prefetch_changed)) prefetcher_.settle();
    if (effects_.take(Signal::gate_notes_arrived)) {
      has_gate_notes_ = true;
      if (on_gate_notes_) on_gate_notes_();
    }
    if (effects_.take(Signal::placements)) start_placements();
    if (effects_.take(Signal::sends_to_stage)) start_staging();
    if (effects_.take(Signal::channels_to_open)) {
      for (const Route route : std::exchange(effects_.channels_to_open, {}))
        channel_attempts_.start(route);
    }
    if (effects_.take(Signal::channel_transfers)) {
      for (const ChannelTransfer& transfer : std::exchange(effects_.channel_transfers, {})) {
        if (!channels_.usable(transfer.route)) core_.on_malformed_frame(FrameType::offer);
        channel_attempts_.start(transfer.route);
        if (core_.live()) channels_.start(transfer);
      }
    }
    if (effects_.take(Signal::goodbye_written)) driver_.shut_down_writing();
    if (effects_.take(Signal::session_ended)) on_ended();
    if (effects_.take(Signal::session_released)) on_released();
    // `read` handles this one. It is still raised only if an exception came between.
    effects_.take(Signal::runtime_frame);
  }
}

void Session::start_placements() {
  for (PlacementJob& job : std::exchange(effects_.placements, {})) {
    if (!job.may_block) {
      core_.on_placed(job, place(job, *context_));
      continue;
    }
    if (!placements_) placements_ = std::make_shared<GpuJobQueue>();
    placements_->post(placement_job(shared_from_this(), std::move(job)));
  }
}

void Session::start_staging() {
  for (SendRequest* send : std::exchange(effects_.sends_to_stage, {})) {
    if (send->finished) continue;
    auto& op = static_cast<SendOp&>(*send);
    Device side = side_for(op, *this);
    if (side.type != DeviceType::cpu) {
      const Route route = *routes().gpu.route;
      channel_attempts_.start(route);
      if (!channels_.usable(route)) side = {};
    }
    if (ready_on(side, op)) {
      core_.release_held(op, side.type != DeviceType::cpu);
      continue;
    }
    if (!stagings_) stagings_ = std::make_shared<GpuJobQueue>();
    stagings_->post(staging_job(op, side));
  }
}

void Session::on_ended() {
  loss_ = core_.loss();
  phase_ = SessionState::Phase::ended;
  end_is_news_ = true;
  rest_cut_off_ = core_.rest_cut_off(driver_.unacknowledged_bytes());
  deadline_timer_.reset();
  burst_timer_.reset();
  parking_.stop();
  prefetcher_.settle();
  for (int using_memory = channels_.abort(context_); using_memory != 0; --using_memory)
    core_.hold();
  core_.release_hold();
}

void Session::on_released() {
  if (!driver_.open()) return;
  driver_.close();
  if (death_watch_ && death_watch_->has_threads())
    Context::retire_in_turn(context_, std::move(death_watch_));
  death_watch_.reset();
  context_->count_returned_resource();
}

}  // namespace manyworld::detail
