// A participant's collectives: the real Gate, driven as worlds/collectives/collectives.cpp
// drives it.
#include "collectives.hpp"

#include "collective_checks.hpp"
#include "collective_program.hpp"
#include "simulation.hpp"
#include "worlds/runtime/session.hpp"

namespace manyworld::detail::sim {
namespace {

std::string_view note_name(GateNote::Kind kind) {
  constexpr std::array names{"ask", "withdraw", "open", "enter", "confirm", "end", "group"};
  return names.at(static_cast<std::size_t>(kind));
}

}  // namespace

Collectives::Collectives(Participant& owner)
    : owner_(owner), gate_(owner.rank(), owner.size(), owner.incarnation()) {}

void Collectives::post(CollectiveCall& call) {
  call.previous = latest();
  calls_.push_back(&call);
  advance();
  check_new_call(call);
}

void Collectives::give_up(Errc why) {
  for (std::size_t index = front_; index < calls_.size(); ++index) calls_[index]->cancelled = true;
  gate_.stop({why, owner_.rank()}, actions_);
  advance();
}

void Collectives::close(Errc why) {
  give_up(why);
  sessions_ = {};
}

void Collectives::on_joined(SessionRecord& session) {
  const int rank = session.peer().rank();
  sessions_[rank] = &session;
  session.session->listen_for_gate_notes([this] {
    owner_.process().post([this] {
      if (!owner_.closing()) advance();
    });
  });
  gate_.on_joined(rank, session.peer().incarnation(), actions_);
  advance();
}

void Collectives::on_parted(SessionRecord& session, bool left) {
  const int rank = session.peer().rank();
  advance();
  const std::size_t unfinished_before = unfinished();
  gate_.on_parted(rank, {left ? Errc::peer_left : Errc::peer_lost, rank}, actions_);
  sessions_[rank] = nullptr;
  advance();
  if (unfinished() != 0) check_call_after_loss(*calls_[front_], session);
  if (unfinished() == unfinished_before ||
      calls_[front_ - 1]->stage != CollectiveCall::Stage::failed)
    return;
  // The failed call tells the program of the loss, unless the program drops it unread.
  session.session->report_loss();
  if (rng().one_in(4)) return session.session->withdraw_loss_report();
  ++session.loss_reports;
}

void Collectives::advance() {
  read_notes();
  for (;;) {
    send_notes();
    if (unfinished() == 0) return;
    CollectiveCall& call = *calls_[front_];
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
  for (SessionRecord* session : sessions_) {
    if (session == nullptr || !session->session->has_gate_notes()) continue;
    ByteWriter notes;
    session->session->take_gate_notes(notes);
    for (ConstBytes rest = notes.bytes(); !rest.empty();) {
      const auto size = ByteReader(rest).get<std::uint32_t>();
      on_note(session->peer(), rest.subspan(sizeof size, size));
      rest = rest.subspan(sizeof size + size);
    }
  }
}

void Collectives::on_note(const Participant& from, ConstBytes bytes) {
  const std::optional<GateNote> note = decode_gate_note(bytes, owner_.size());
  if (note) {
    owner_.log("gets ", note_name(note->kind), " from ", from.who(), ": epoch ", note->epoch % 1000,
               ", number ", note->number % 1000);
  }
  require(note && gate_.on_note(from.rank(), *note, actions_), Promise::survivors_carry_on,
          owner_.who(), " refused a note from ", from.who(), ", which would end a healthy session");
}

void Collectives::send_notes() {
  for (const Gate::Action& action : actions_) {
    if (SessionRecord* to = sessions_[action.to_rank]) to->session->send_gate_note(action.note);
  }
  actions_.clear();
}

void Collectives::step(CollectiveCall& call) {
  if (call.stage == CollectiveCall::Stage::running) return;
  if (call.cancelled) return end(call, false);
  if (call.regroup) {
    if (std::exchange(call.stage, CollectiveCall::Stage::entered) ==
        CollectiveCall::Stage::queued) {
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

void Collectives::step_in_epoch(CollectiveCall& call) {
  if (call.stage == CollectiveCall::Stage::queued) {
    call.stage = CollectiveCall::Stage::entered;
    return gate_.enter(call.signature, call.route_options, call.shares, actions_);
  }
  if (call.stage == CollectiveCall::Stage::entered) {
    const std::optional<RouteOptions> passed = gate_.passed();
    if (!passed) return;
    call.taken = *passed;
    for (int rank = 0; rank < owner_.size(); ++rank) {
      const int id = rank == owner_.rank() ? call.id : ByteReader(gate_.payload(rank)).get<int>();
      call.met[rank] = &simulation().calls.at(static_cast<std::size_t>(id - 1));
    }
    if (!passed->inlined) {
      call.stage = CollectiveCall::Stage::running;
      return scheduler().after(rng().spread(20us, 5ms), &owner_.process(), [this, &call] {
        call.stage = CollectiveCall::Stage::ran;
        advance();
      });
    }
  } else if (call.stage == CollectiveCall::Stage::ran && call.taken.nccl) {
    call.stage = CollectiveCall::Stage::confirming;
    return gate_.confirm(actions_);
  } else if (call.stage == CollectiveCall::Stage::confirming && !gate_.confirmed()) {
    return;
  }
  gate_.finish(actions_);
  end(call, true);
}

void Collectives::end(CollectiveCall& call, bool succeeded) {
  call.stage = succeeded ? CollectiveCall::Stage::succeeded : CollectiveCall::Stage::failed;
  owner_.log("c", call.id, succeeded ? " succeeds" : " fails");
  check_ended_call(call);
  on_call_ended(call);
}

}  // namespace manyworld::detail::sim
