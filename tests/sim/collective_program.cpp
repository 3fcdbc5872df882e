// The part of the simulated programs that calls collectives.
#include "collective_program.hpp"

#include "simulation.hpp"

namespace manyworld::detail::sim {
namespace {

// All calls are alike, so that no mismatch hides a sum across steps.
CollectiveCall& prepare_call(Participant& member) {
  CollectiveCall& call = simulation().calls.emplace_back();
  call.id = static_cast<int>(simulation().calls.size());
  call.owner = &member;
  const CollectiveCall* before = member.collectives().latest();
  call.regroup = before != nullptr && before->stage == CollectiveCall::Stage::failed;
  call.signature.kind = CollectiveKind::all_to_all;
  call.route_options.inlined = !rng().one_in(6);
  call.route_options.nccl = !rng().one_in(6);
  call.shares.fill({std::as_bytes(std::span(&call.id, 1)), 1, 1});
  return call;
}

void make_call(CollectiveCall& call, std::string_view remark) {
  call.owner->log("calls c", call.id, call.regroup ? ", a regroup" : ", a collective", remark);
  call.owner->collectives().post(call);
}

void give_up(Participant& member, Errc why) {
  member.log("FAULT: ", why == Errc::timeout ? "a call times out" : "cancels its calls");
  count(Counter::cancelled_collective);
  member.collectives().give_up(why);
}

void act_in_collectives(Participant& member) {
  const std::size_t unfinished = member.collectives().unfinished();
  if (unfinished != 0 && rng().one_in(12)) return give_up(member, Errc::cancelled);
  if (unfinished >= static_cast<std::size_t>(rng().among({1, 1, 1, 3}))) return;

  CollectiveCall& call = prepare_call(member);
  if (plan().short_collective_timeouts && rng().one_in(2)) {
    scheduler().after(rng().spread(20us, 4ms), &member.process(), [&call] {
      if (!call.ended() && !call.owner->closing() && !simulation().faults_are_over)
        give_up(*call.owner, Errc::timeout);
    });
  }
  call.regroup = call.regroup ? !rng().one_in(8) : rng().one_in(40);
  if (call.regroup || !rng().one_in(40)) return make_call(call, "");
  count(Counter::mismatched_collective);
  if (rng().one_in(2)) {
    call.signature.dtype.bits = 16;
    return make_call(call, " of another dtype");
  }
  ++call.shares[(member.rank() + rng().between(1, member.size() - 1)) % member.size()].sends;
  make_call(call, " with one size wrong");
}

}  // namespace

void call_next(Participant& member, bool last) {
  CollectiveCall& call = prepare_call(member);
  call.last = last;
  make_call(call, "");
}

void act_in_collectives_soon(Participant& member) {
  scheduler().after(rng().spread(5us, 2ms), &member.process(), [&member] {
    if (!simulation().faults_are_over && !member.closing()) act_in_collectives(member);
  });
}

void on_call_ended(const CollectiveCall& call) {
  Participant& member = *call.owner;
  if (call.last) {
    scheduler().after({}, &member.process(), [&member] { member.leave({}); });
  } else if (plan().regroups_at_once &&
             (call.regroup || call.stage == CollectiveCall::Stage::failed)) {
    act_in_collectives_soon(member);
  }
}

}  // namespace manyworld::detail::sim
