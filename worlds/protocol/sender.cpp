// Sender: the sending half of a session.
#include "protocol/sender.hpp"

#include <algorithm>
#include <vector>

namespace manyworld::detail {
namespace {

using SendStage = SendRequest::Stage;

/// A chunk leaves this much of a write for the frames that go with it.
constexpr std::size_t room_for_headers = 64;
/// Small messages share a batch until it has this size.
constexpr std::size_t full_batch_bytes = std::size_t{15} << 10U;

SendRequest& request_of(Send& send) noexcept { return static_cast<SendRequest&>(send); }

}  // namespace

void Sender::post(SendRequest& send) {
  if (!send.size.within(peer_limits_)) return fail_as_too_large(send);
  if (!has_room()) {
    return fail_unsent(
        send,
        state_.error(Errc::queue_full, state_.options.max_pending_sends, " sends to rank ",
                     state_.rank, " are unfinished; wait for some, or raise max_pending_sends"));
  }
  price(send);
  queue_.push(send);
  if (send.held && state_.phase == SessionState::Phase::live) ask_for_staging(send);
}

void Sender::price(SendRequest& send) const {
  send.inlined = !send.on_gpu && inlines(send.size.bytes);
  send.cost = message_overhead + description_bytes(send.metadata, send.tensors) +
              (send.inlined ? send.size.bytes : 0);
}

Route Sender::route_of(const SendRequest& send) const {
  return send.on_gpu ? *state_.routes.gpu : state_.routes.host;
}

void Sender::cancel(SendRequest& send, Errc why) {
  send.deadline = never;
  switch (send.stage) {
    case SendStage::queued:
      queue_.remove(send);
      return fail_unsent(send, unmatched_error(send, why));
    case SendStage::staging:
      send.withdrawing = send.withdrawing.value_or(why);
      return;
    case SendStage::in_batch:
      must_let_go_of_batch_ = true;
      return;
    case SendStage::offered:
      if (send.dropped && why == Errc::timeout) {
        // If it were withdrawn, the receiver could take later messages before the session ends.
        offers_.erase(send.offer);
        return fail_unsent(send, unmatched_error(send, why));
      }
      if (send.withdrawing) return;
      send.withdrawing = why;
      return state_.frames.queue(FrameType::withdraw, send.offer);
    case SendStage::accepted:
      return;
  }
}

TimePoint Sender::expire(TimePoint now) {
  TimePoint next = never;
  std::vector<SendRequest*> overdue;
  const auto look_at = [&](Send& entry) {
    SendRequest& send = request_of(entry);
    if (send.deadline <= now) return overdue.push_back(&send);
    next = std::min(next, send.deadline);
  };
  queue_.queued().for_each(look_at);
  in_batch_.for_each(look_at);
  for (const auto& [offer, send] : offers_) look_at(*send);
  for (SendRequest* send : overdue) cancel(*send, Errc::timeout);
  return next;
}

void Sender::on_attached() {
  queue_.queued().for_each([&](Send& send) {
    if (send.held) ask_for_staging(request_of(send));
  });
}

void Sender::ask_for_staging(SendRequest& send) {
  state_.effects.sends_to_stage.push_back(&send);
  state_.effects.raise(Effects::Signal::sends_to_stage);
}

void Sender::release_held(SendRequest& send, bool on_gpu) {
  send.stage = SendStage::queued;
  send.on_gpu = on_gpu;
  price(send);
  queue_.unhold(send);
}

void Sender::begin_staging(SendRequest& send) noexcept {
  send.stage = SendStage::staging;
  staging_ = &send;
}

void Sender::finish_staging(SendRequest& send, bool on_gpu, const Error* failure) {
  staging_ = nullptr;
  const bool too_large = !send.size.within(peer_limits_);
  if (!send.withdrawing && !too_large && failure == nullptr) return release_held(send, on_gpu);
  queue_.remove(send);
  if (send.withdrawing) return fail_unsent(send, unmatched_error(send, *send.withdrawing));
  if (too_large) return fail_as_too_large(send);
  fail_unsent(
      send, state_.error(failure->code, "cannot send to rank ", state_.rank, ": ", failure->cause));
}

bool Sender::load_batch(std::size_t step) {
  chunk_next_ = !chunk_next_;
  const bool loaded = (chunk_next_ && load_chunk(step)) || load_headers() || load_chunk(step);
  progress_ += loaded ? 1 : 0;
  return loaded;
}

bool Sender::load_headers() {
  FrameWriter& frames = state_.frames;
  SendRequest* last = nullptr;
  bool payload_follows = false;
  do {
    const SendQueue::Turn turn = queue_.next();
    if (turn.send == nullptr) break;
    if (turn.want != 0) frames.queue(FrameType::wanted, turn.want);
    last = &request_of(*turn.send);
    payload_follows = queue_header(*last);
  } while (!payload_follows && frames.queued_bytes() < full_batch_bytes);
  if (base_window_ && !payload_follows && waits_for_credit() &&
      !std::exchange(said_starved_, true)) {
    frames.queue(FrameType::starved);
  }
  if (last == nullptr) return false;
  frames.load();
  if (payload_follows) add_payload(*last, last->size.bytes);
  return true;
}

bool Sender::queue_header(SendRequest& send) {
  FrameWriter& frames = state_.frames;
  const bool pushed = !send.inlined && pay_for_push(send);
  if (send.inlined) {
    send.stage = SendStage::in_batch;
    in_batch_.push_back(send);
  } else {
    send.stage = SendStage::offered;
    send.offer = ++last_offer_;
    offers_.emplace_hint(offers_.end(), send.offer, &send);
  }
  ByteWriter& body = send.inlined ? frames.begin(FrameType::message, send.size.bytes)
                                  : frames.begin(pushed ? FrameType::push : FrameType::offer, 0);
  if (!send.inlined) body.put(send.offer, route_of(send));
  encode_description(body, send.tag, send.metadata, send.tensors);
  frames.end();

  if (pushed) start_on_link(send);
  if (!send.inlined) {
    if (route_of(send) == state_.routes.link) return false;
    state_.effects.channels_to_open.push_back(route_of(send));
    state_.effects.raise(Effects::Signal::channels_to_open);
    return false;
  }
  if (send.size.bytes > max_batched_payload) return true;
  for (PayloadCursor cursor; cursor.passed() != send.size.bytes;) {
    const Bytes run = cursor.peek(send.payload, send.size.bytes);
    frames.queue_payload(run);
    cursor.advance(run.size());
  }
  return false;
}

bool Sender::pay_for_push(const SendRequest& send) {
  if (!base_window_ || route_of(send) != state_.routes.link ||
      queue_.spare_above(*base_window_) < send.size.bytes) {
    return false;
  }
  queue_.charge(send.size.bytes);
  return true;
}

void Sender::start_on_link(SendRequest& send) {
  send.stage = SendStage::accepted;
  on_link_.add(send);
}

bool Sender::load_chunk(std::size_t step) {
  if (on_link_.empty()) return false;
  last_chunk_of_ = on_link_.take_turn([&](SendRequest& send) {
    const std::size_t bytes =
        std::min(step - room_for_headers, send.size.bytes - send.cursor.passed());
    state_.frames.begin(FrameType::data, bytes).put(send.offer);
    state_.frames.end();
    state_.frames.load();
    add_payload(send, bytes);
  });
  return true;
}

void Sender::add_payload(SendRequest& send, std::size_t bytes) {
  while (bytes != 0) {
    const Bytes part = send.cursor.peek(send.payload, bytes);
    state_.frames.add_payload(part);
    send.cursor.advance(part.size());
    bytes -= part.size();
  }
}

void Sender::on_batch_written() {
  must_let_go_of_batch_ = false;
  while (Send* entry = in_batch_.pop_front()) {
    SendRequest& send = request_of(*entry);
    succeed(send, state_.routes.link, send.size.bytes);
  }
  if (SendRequest* send = std::exchange(last_chunk_of_, nullptr)) on_transfer_finished(send->offer);
}

void Sender::let_go_of_batch() {
  state_.frames.copy_batch();
  on_batch_written();
}

bool Sender::let_go_of_tensors(SendRequest& send, bool writing) {
  if (send.moved) return true;
  const bool on_link = last_chunk_of_ == &send || on_link_.contains(send);
  const bool with_channel = send.stage == SendStage::accepted && !on_link;
  if (send.stage == SendStage::staging || with_channel) return false;
  if (send.stage != SendStage::in_batch && send.cursor.passed() == 0) return true;
  if (writing) return false;
  if (send.stage == SendStage::in_batch) {
    let_go_of_batch();
  } else if (state_.frames.batch_bytes() != 0) {
    state_.frames.copy_batch();
  }
  return true;
}

void Sender::on_transfer_finished(std::uint64_t offer) {
  SendRequest& send = *offers_.at(offer);
  send.moved = true;
  finish_if_complete(send);
}

void Sender::finish_if_complete(SendRequest& send) {
  const bool needs_done = !base_window_ || route_of(send) != state_.routes.link;
  if (!send.moved || (needs_done && !send.acknowledged)) return;
  offers_.erase(send.offer);
  succeed(send, route_of(send), send.size.bytes);
}

void Sender::succeed(SendRequest& send, Route route, std::size_t bytes_moved) {
  count_sent(route, bytes_moved);
  state_.succeed(send);
}

bool Sender::on_frame(FrameType type, ByteReader& body) {
  if (type == FrameType::credit) {
    ++progress_;
    queue_.grant(body.get<std::uint32_t>());
    said_starved_ = false;
    return true;
  }
  if (type == FrameType::distant) {
    base_window_ = body.get<std::uint64_t>();
    return true;
  }
  if (type == FrameType::reclaim) {
    const std::uint64_t surplus = queue_.give_up_above(body.get<std::uint64_t>());
    if (surplus != 0) state_.frames.queue(FrameType::returned, surplus);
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

void Sender::on_limits(const MessageSize& limits) {
  peer_limits_ = limits;
  // These were posted before the peer had said. `finish_staging` checks one that is being staged.
  queue_.queued().for_each([&](Send& entry) {
    SendRequest& send = request_of(entry);
    if (send.stage != SendStage::queued || send.size.within(limits)) return;
    queue_.remove(send);
    fail_as_too_large(send);
  });
}

bool Sender::on_answer(FrameType type, SendRequest& send) {
  ++progress_;
  if (send.stage == SendStage::accepted) {
    if (type != FrameType::done) return false;
    send.acknowledged = true;
    finish_if_complete(send);
    return true;
  }
  if (type == FrameType::accept) {
    if (route_of(send) == state_.routes.link) {
      start_on_link(send);
    } else {
      send.stage = SendStage::accepted;
      state_.effects.channel_transfers.push_back({route_of(send), false, send.offer, send.payload});
      state_.effects.raise(Effects::Signal::channel_transfers);
    }
    return true;
  }
  if (type == FrameType::withdrawn && !send.withdrawing) return false;
  offers_.erase(send.offer);
  if (type == FrameType::withdrawn) {
    fail_unsent(send, unmatched_error(send, *send.withdrawing));
  } else if (type == FrameType::declined) {
    fail_for_leaving_peer(send);
  } else {
    succeed(send, route_of(send), 0);  // The receiving program has discarded it.
  }
  return true;
}

Error Sender::unmatched_error(const SendRequest& send, Errc why) const {
  return state_.unmatched_error(why, "send to", send.tag);
}

void Sender::fail_unsent(SendRequest& send, const Error& error) {
  if (send.dropped && error.code != Errc::cancelled) state_.request_end_for_gap(error);
  state_.fail(send, error);
}

void Sender::fail_as_too_large(SendRequest& send) {
  fail_unsent(send, too_large_for_peer(state_.options, state_.rank, send.size, peer_limits_));
}

void Sender::fail_for_leaving_peer(SendRequest& send) {
  state_.fail(send, state_.error(Errc::peer_left, "rank ", state_.rank,
                                 " left without receiving the message"));
}

void Sender::fail_queued_for_leaving_peer() {
  queue_.queued().for_each([&](Send& send) {
    if (&send == staging_) return;
    queue_.remove(send);
    fail_for_leaving_peer(request_of(send));
  });
}

void Sender::end() {
  on_link_.clear();
  last_chunk_of_ = nullptr;
  std::erase_if(offers_, [&](const auto& entry) {
    SendRequest& send = *entry.second;
    if (send.stage != SendStage::offered) return false;
    // The receiver may have honoured a withdrawal and taken later messages of the tag. None of this
    // one has left, so it finishes as it was asked to, and the program knows of the gap.
    if (send.withdrawing) {
      state_.fail(send, unmatched_error(send, *send.withdrawing));
    } else {
      state_.fail_with_loss(send);
    }
    return true;
  });
  while (Send* send = queue_.queued().first()) {
    queue_.remove(*send);
    if (send != staging_) state_.fail_with_loss(request_of(*send));
  }
}

void Sender::release() {
  if (SendRequest* send = std::exchange(staging_, nullptr)) state_.fail_with_loss(*send);
  while (Send* send = in_batch_.pop_front()) state_.fail_with_loss(request_of(*send));
  for (const auto& [offer, send] : std::exchange(offers_, {})) {
    if (send->acknowledged) {
      succeed(*send, route_of(*send), send->size.bytes);
    } else {
      state_.fail_with_loss(*send);
    }
  }
}

bool Sender::has_unanswered_offer() const {
  return std::ranges::any_of(
      offers_, [](const auto& entry) { return entry.second->stage == SendStage::offered; });
}

}  // namespace manyworld::detail
