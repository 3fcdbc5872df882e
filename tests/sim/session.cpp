// A simulated session, around the real Liveness, SendQueue and Matcher.
#include "session.hpp"

#include "scene.hpp"

namespace manyworld::detail::sim {

using Kind = Packet::Kind;

Session::Session(Node& node, int rank)
    : node_(node), scene_(node.scene()), rank_(rank), matcher_(scene_.plan.window) {}

void Session::attach(Socket& socket) {
  socket_ = &socket;
  socket.session = this;
  liveness_ = Liveness({node_.timeout(), peer().timeout(), scene_.plan.transfer_timeout},
                       scene_.stage.now());
  last_heard = node_.mark();
  scene_.stage.count(Seen::session);
  node_.log("has a session with ", peer().run());
}

void Session::send(const Packet& packet) {
  if (live()) scene_.network.send(*socket_, packet);
}

void Session::read() {
  while (live()) {
    const std::optional<Packet> packet = scene_.network.receive(*socket_);
    if (!packet) return;
    liveness_.heard(scene_.stage.now());
    last_heard = node_.mark();
    on_frame(*packet);
  }
}

void Session::on_frame(const Packet& packet) {
  switch (packet.kind) {
    case Kind::message:
    case Kind::offer:
      return on_header(packet);
    case Kind::data:
      return on_data(packet.letter->parcel);
    case Kind::withdraw:
      if (Parcel& parcel = packet.letter->parcel; parcel.stage == Parcel::Stage::offered) {
        throw_away(parcel, Kind::withdrawn);
      }
      return;
    case Kind::heartbeat:
      return;
    case Kind::roster:
      return node_.post_roster(packet.bytes);
    case Kind::gate:
      return gate_notes.push_back(packet.bytes);
    case Kind::evicted:
      return end(End::evicted);
    case Kind::goodbye:
      return end(End::goodbye);
    case Kind::eof:
      return end(End::eof);
    default:
      return on_answer(packet);
  }
}

void Session::note_transfer() {
  liveness_.transferred(scene_.stage.now());
  last_transferred = node_.mark();
}

TimePoint Session::inspect(Duration late) {
  using Health = Liveness::Health;
  const TimePoint now = scene_.stage.now();
  liveness_.excuse(late, now);
  if (liveness_.health(now, transferring()) != Health::alive) read();
  if (const Health health = liveness_.health(now, transferring()); health != Health::alive) {
    end(health == Health::silent ? End::silence : End::stall);
  } else if (liveness_.take_heartbeat(now)) {
    send({Kind::heartbeat});
  }
  node_.slot(rank_).settle();
  if (!live()) return never;
  scene_.referee.on_inspected(*this);
  return liveness_.next_check(transferring());
}

void Session::end(End why) {
  constexpr std::array causes{
      "its connection closed",          "it is silent",          "a transfer has stalled",
      "another process holds the rank", "it has connected anew", "it is evicted",
      "it has evicted this process",    "it said goodbye",       "this process is ending"};
  if (end_) return;
  if (live()) {
    if (why != End::closing) {
      node_.log("ends its session with ", peer().run(), ": ",
                causes.at(static_cast<std::size_t>(why)));
    }
    scene_.referee.on_ending(*this, why);
    scene_.network.close(*socket_);
  }
  end_ = why;
  end_receives();
  end_sends();
  node_.on_session_ended(*this);
}

// The sending half.

void Session::post(Letter& letter) {
  letter.sender = this;
  scene_.referee.on_posted(letter);
  letters_.push_back(&letter);
  if (!end_) return queue_.push(letter);
  reported = true;
  finish(letter, "fails: peer_lost");
}

void Session::unhold(Letter& letter) {
  if (letter.stage == Letter::Stage::queued) queue_.unhold(letter);
}

void Session::cancel(Letter& letter) {
  if (letter.stage == Letter::Stage::queued) {
    queue_.remove(letter);
    scene_.stage.count(Seen::cancelled_send);
    scene_.referee.on_given_up(letter);
    finish(letter, "is cancelled");
  } else if (letter.stage == Letter::Stage::offered && !std::exchange(letter.withdrawing, true)) {
    node_.log("asks to withdraw m", letter.id);
    send({Kind::withdraw, 0, &letter});
  }
}

void Session::load() {
  for (SendQueue::Turn turn = queue_.next(); turn.send != nullptr; turn = queue_.next()) {
    auto& letter = static_cast<Letter&>(*turn.send);
    require(!letter.held, Promise::never_wrong_data, "m", letter.id, " left before it was ready");
    letter.stage = Letter::Stage::offered;
    send({letter.chunks == 0 ? Kind::message : Kind::offer, turn.want, &letter});
    if (letter.chunks == 0) finish(letter, "succeeds");
  }
}

void Session::on_answer(const Packet& packet) {
  if (packet.kind == Kind::credit) return queue_.grant(static_cast<std::uint32_t>(packet.value));
  if (packet.kind == Kind::want) return queue_.want(packet.value, packet.tag);
  if (packet.kind == Kind::unwant) return queue_.unwant(packet.value);
  if (packet.kind == Kind::accept) return move_chunks(*packet.letter);
  scene_.stage.count(Seen::withdrawn_offer, packet.kind == Kind::withdrawn);
  finish(*packet.letter, packet.kind == Kind::done ? "succeeds" : "is cancelled");
}

// Each transfer has its own pace, as on different routes, so that a later one can finish first.
void Session::move_chunks(Letter& letter) {
  letter.stage = Letter::Stage::accepted;
  letter.stalled = scene_.plan.stalls && !scene_.faults_are_over && scene_.stage.random.one_in(8);
  if (letter.stalled) {
    scene_.stage.count(Seen::stalled_transfer);
    node_.log("FAULT: the transfer of m", letter.id, " stalls");
  }
  Duration delay{};
  for (int chunk = letter.stalled ? 1 : 0; chunk < letter.chunks; ++chunk) {
    delay += scene_.stage.random.spread(20us, Plan::max_chunk_time);
    scene_.stage.after(delay, &node_, [this, &letter] { send({Kind::data, 0, &letter}); });
  }
}

void Session::finish(Letter& letter, std::string_view how) {
  require(letter.stage != Letter::Stage::ended, Promise::every_operation_ends, "the send of m",
          letter.id, " ended twice");
  letter.stage = Letter::Stage::ended;
  node_.log("the send of m", letter.id, " ", how);
}

void Session::end_sends() {
  while (Send* queued = queue_.queued().first()) {
    queue_.remove(*queued);
    static_cast<Letter*>(queued)->stage = Letter::Stage::offered;
  }
  for (Letter* letter : letters_) {
    if (letter->stage == Letter::Stage::queued || letter->stage == Letter::Stage::ended) continue;
    reported = true;
    finish(*letter, "fails: peer_lost");
  }
}

// The receiving half.

void Session::post(Request& request) {
  request.session = this;
  if (Arrival* arrival = matcher_.first_queued_for(request.tag)) {
    return match(static_cast<Parcel&>(*arrival), request);
  }
  if (!end_) return matcher_.wait(request);
  reported = true;
  finish(request, "fails: peer_lost");
}

void Session::cancel(Request& request) {
  if (request.ended || request.matched) return;
  matcher_.stop_waiting(request);
  scene_.stage.count(Seen::cancelled_receive);
  finish(request, "is cancelled");
}

void Session::drop(Request& request) {
  if (request.letter == nullptr) return cancel(request);
  Parcel& parcel = request.letter->parcel;
  if (!request.ended) {
    // A later message of its tag must wait behind it.
    if (Matcher::successor(parcel) != nullptr) return;
    matcher_.finish(parcel);
    finish(request, "is dropped");
  }
  request.letter = nullptr;
  put_back(parcel);
}

void Session::put_back(Parcel& parcel) {
  node_.log("puts m", parcel.letter->id, " back");
  scene_.stage.count(Seen::dropped_receive);
  scene_.referee.on_put_back(*parcel.letter);
  parcel.was_put_back = true;
  matcher_.put_back(parcel);
  match_waiting(parcel);
}

void Session::discard(Tag tag) {
  matcher_.queued().for_each([&](Arrival& arrival) {
    if (arrival.tag != tag) return;
    scene_.stage.count(Seen::discard);
    throw_away(static_cast<Parcel&>(arrival), Kind::done);
  });
}

void Session::throw_away(Parcel& parcel, Kind answer) {
  node_.log("throws m", parcel.letter->id, " away");
  scene_.referee.on_given_up(*parcel.letter);
  matcher_.drop(parcel);
  parcel.discarded = true;
  if (parcel.stage != Parcel::Stage::offered) return;
  parcel.stage = Parcel::Stage::absent;
  send({answer, 0, parcel.letter});
}

void Session::serve_inbox() {
  auto* oldest = static_cast<Parcel*>(matcher_.queued().first());
  if (oldest == nullptr || !oldest->whole || !matcher_.in_turn(*oldest)) return;
  matcher_.drop(*oldest);
  node_.log("recv_any gets m", oldest->letter->id);
  scene_.referee.on_matched(*oldest->letter, any_tag);
  scene_.referee.on_delivered(*oldest->letter);
}

void Session::settle(std::size_t leftovers) {
  if (scene_.plan.fetches_ahead) {
    matcher_.queued().for_each([&](Arrival& arrival) { fetch(static_cast<Parcel&>(arrival)); });
  }
  matcher_.plan(leftovers, flow_);
  for (const FlowAction& action : flow_) {
    if (action.kind == FlowAction::Kind::credit) {
      node_.log("grants ", peer().run(), " ", action.value, " bytes");
      send({Kind::credit, action.value});
    } else if (action.kind == FlowAction::Kind::want) {
      node_.log("wants tag ", action.tag, " from ", peer().run(), ", as w", action.value);
      send({Kind::want, action.value, nullptr, action.tag});
    } else {
      send({Kind::unwant, action.value});
    }
  }
  flow_.clear();
}

void Session::on_header(const Packet& packet) {
  Letter& letter = *packet.letter;
  Parcel& parcel = letter.parcel;
  letter.receiver = this;
  parcel.letter = &letter;
  parcel.tag = letter.tag;
  parcel.cost = letter.cost;
  parcel.came_by_want = packet.value != 0;
  parcel.chunks_missing = letter.chunks;
  parcel.whole = letter.chunks == 0;
  parcel.stage = parcel.whole ? Parcel::Stage::landed : Parcel::Stage::offered;
  node_.log(parcel.whole ? "reads m" : "is offered m", letter.id,
            parcel.came_by_want ? ", which it wanted" : "");
  scene_.referee.on_arriving(letter);
  require(matcher_.arrive(parcel, packet.value), Promise::survivors_carry_on, "m", letter.id,
          " came with neither credit nor a want, which would end a healthy session");
  match_waiting(parcel);
}

void Session::match_waiting(Parcel& parcel) {
  if (Receive* receive = matcher_.first_waiting_for(parcel.tag)) {
    matcher_.stop_waiting(*receive);
    match(parcel, static_cast<Request&>(*receive));
  }
}

void Session::match(Parcel& parcel, Request& request) {
  node_.log("receive q", request.id, " matches m", parcel.letter->id);
  scene_.referee.on_matched(*parcel.letter, request.tag);
  matcher_.match(parcel, request);
  request.letter = parcel.letter;
  fetch(parcel);
  deliver(parcel);
}

void Session::fetch(Parcel& parcel) {
  if (parcel.stage != Parcel::Stage::offered) return;
  parcel.stage = Parcel::Stage::moving;
  if (moving_++ == 0) note_transfer();
  send({Kind::accept, 0, parcel.letter});
}

void Session::on_data(Parcel& parcel) {
  note_transfer();
  ++parcel.letter->chunks_arrived;
  if (--parcel.chunks_missing != 0) return;
  --moving_;
  node_.log("has all of m", parcel.letter->id);
  send({Kind::done, 0, parcel.letter});
  parcel.whole = true;
  parcel.stage = Parcel::Stage::landed;
  if (parcel.receive != nullptr) deliver(parcel);
}

void Session::deliver(Parcel& first) {
  scene_.stage.count(Seen::waited_for_turn, first.whole && !matcher_.in_turn(first));
  for (Arrival* next = &first; next != nullptr && next->whole && matcher_.in_turn(*next);) {
    auto& parcel = static_cast<Parcel&>(*std::exchange(next, Matcher::successor(*next)));
    matcher_.finish(parcel);
    finish(static_cast<Request&>(*parcel.receive), "succeeds");
    scene_.referee.on_delivered(*parcel.letter);
  }
}

void Session::finish(Request& request, std::string_view how) {
  require(!std::exchange(request.ended, true), Promise::every_operation_ends, "receive q",
          request.id, " ended twice");
  node_.log("receive q", request.id, " ", how);
}

void Session::end_receives() {
  const auto fail = [&](Receive& receive) {
    auto& request = static_cast<Request&>(receive);
    request.letter = nullptr;
    reported = true;
    finish(request, "fails: peer_lost");
  };
  while (Receive* receive = matcher_.waiting().first()) {
    matcher_.stop_waiting(*receive);
    fail(*receive);
  }
  moving_ = 0;
  List<Arrival> lost;
  matcher_.cut(lost);
  lost.for_each([&](Arrival& arrival) {
    const Letter& letter = *static_cast<Parcel&>(arrival).letter;
    node_.log("loses m", letter.id);
    scene_.referee.on_lost(letter);
    if (arrival.receive != nullptr) fail(*arrival.receive);
  });
}

}  // namespace manyworld::detail::sim
