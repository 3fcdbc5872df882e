// A simulated process's collectives: the real Gate, driven as worlds/collectives/collectives.cpp
// drives it.
#include "collectives.hpp"

#include "program.hpp"

namespace manyworld::detail::sim {
namespace {

std::string_view note_name(GateNote::Kind kind) {
  constexpr std::array names{"ask", "withdraw", "open", "enter", "confirm", "end", "group"};
  return names.at(static_cast<std::size_t>(kind));
}

}  // namespace

Collectives::Collectives(Node& node)
    : node_(node), gate_(node.rank(), node.scene().plan.size, node.incarnation()) {}

void Collectives::post(Call& call) {
  call.before = latest();
  calls_.push_back(&call);
  advance();
  node_.scene().referee.on_called(call);
}

void Collectives::give_up(Errc why) {
  for (std::size_t index = front_; index < calls_.size(); ++index) calls_[index]->cancelled = true;
  gate_.stop({why, node_.rank()}, actions_);
  advance();
}

void Collectives::on_joined(Session& session) {
  circle_[session.rank()] = &session;
  gate_.on_joined(session.rank(), session.peer().incarnation(), actions_);
  advance();
}

void Collectives::on_parted(const Session& session) {
  advance();
  const bool left = session.ending() == Session::End::goodbye;
  gate_.on_parted(session.rank(), {left ? Errc::peer_left : Errc::peer_lost, session.rank()},
                  actions_);
  circle_[session.rank()] = nullptr;
  advance();
  if (unfinished() != 0) node_.scene().referee.on_call_outlived(*calls_[front_], session);
}

void Collectives::advance() {
  read_notes();
  for (;;) {
    send_notes();
    if (unfinished() == 0) return;
    Call& call = *calls_[front_];
    const auto before = std::pair(call.stage, gate_.state());
    step(call);
    if (call.ended()) {
      ++front_;
    } else if (before == std::pair(call.stage, gate_.state())) {
      return send_notes();
    }
  }
}

void Collectives::read_notes() {
  for (Session* session : circle_) {
    if (session == nullptr) continue;
    for (const ConstBytes bytes : session->gate_notes) {
      const std::optional<GateNote> note = decode_gate_note(bytes, node_.scene().plan.size);
      if (note) {
        node_.log("gets ", note_name(note->kind), " from ", session->peer().run(), ": epoch ",
                  note->epoch % 1000, ", number ", note->number % 1000);
      }
      require(note && gate_.on_note(session->rank(), *note, actions_), Promise::survivors_carry_on,
              node_.run(), " refused a note from ", session->peer().run(),
              ", which would end a healthy session");
    }
    session->gate_notes.clear();
  }
}

void Collectives::send_notes() {
  for (const Gate::Action& action : actions_) {
    Session* session = circle_[action.to_rank];
    if (session == nullptr) continue;
    encode_gate_note(node_.scene().writer, action.note);
    session->send({.kind = Packet::Kind::gate, .bytes = node_.scene().take_written()});
  }
  actions_.clear();
}

void Collectives::step(Call& call) {
  if (call.stage == Call::Stage::running) return;
  if (call.cancelled) return end(call, false);
  if (call.regroup) {
    if (std::exchange(call.stage, Call::Stage::entered) == Call::Stage::queued) {
      gate_.regroup(actions_);
    } else if (gate_.state() != Gate::State::asking) {
      end(call, true);
    }
    return;
  }
  gate_.begin(actions_);
  if (gate_.state() == Gate::State::open) step_in_epoch(call);
  if (gate_.state() == Gate::State::broken && !call.ended()) end(call, false);
}

void Collectives::step_in_epoch(Call& call) {
  Scene& scene = node_.scene();
  if (call.stage == Call::Stage::queued) {
    call.stage = Call::Stage::entered;
    return gate_.enter(call.signature, call.ways, call.shares, actions_);
  }
  if (call.stage == Call::Stage::entered) {
    const std::optional<RouteOptions> ways = gate_.passed();
    if (!ways) return;
    call.taken = *ways;
    for (int rank = 0; rank < scene.plan.size; ++rank) {
      const int id = rank == node_.rank() ? call.id : ByteReader(gate_.payload(rank)).get<int>();
      call.met[rank] = &scene.calls.at(static_cast<std::size_t>(id - 1));
    }
    if (!ways->inlined) {
      call.stage = Call::Stage::running;
      return scene.stage.after(scene.stage.random.spread(20us, 5ms), &node_, [this, &call] {
        call.stage = Call::Stage::ran;
        advance();
      });
    }
  } else if (call.stage == Call::Stage::ran && call.taken.nccl) {
    call.stage = Call::Stage::confirming;
    return gate_.confirm(actions_);
  } else if (call.stage == Call::Stage::confirming && !gate_.confirmed()) {
    return;
  }
  gate_.finish(actions_);
  end(call, true);
}

void Collectives::end(Call& call, bool succeeded) {
  call.stage = succeeded ? Call::Stage::succeeded : Call::Stage::failed;
  node_.log("c", call.id, succeeded ? " succeeds" : " fails");
  node_.scene().referee.on_call_ended(call);
  on_call_ended(call);
}

}  // namespace manyworld::detail::sim
