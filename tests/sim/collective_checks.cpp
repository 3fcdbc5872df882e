// The checks on collectives: which calls may succeed together, and which a loss must fail.
#include "collective_checks.hpp"

#include "simulation.hpp"

namespace manyworld::detail::sim {

void check_new_call(const CollectiveCall& call) {
  require(
      call.regroup || call.previous != nullptr || !call.owner->history.has_lost_one || call.ended(),
      Promise::no_loss_goes_unseen, "c", call.id, ", a first collective, waits after a loss");
}

void check_call_after_loss(const CollectiveCall& call, const SessionRecord& lost) {
  if (call.regroup || call.stage == CollectiveCall::Stage::running) return;
  const CollectiveCall* theirs = call.used_with[lost.peer().rank()];
  require(theirs != nullptr && theirs->stage == CollectiveCall::Stage::succeeded,
          Promise::no_loss_goes_unseen, "c", call.id, " waits on after the loss of ",
          lost.peer().who(), ", which had not finished it");
}

void check_ended_call(CollectiveCall& call) {
  const bool succeeded = call.stage == CollectiveCall::Stage::succeeded;
  if (call.regroup) return count(Counter::regroup, succeeded);
  count(succeeded ? Counter::collective : Counter::failed_collective);
  if (!succeeded) return;
  require(call.previous == nullptr || call.previous->stage == CollectiveCall::Stage::succeeded,
          Promise::no_loss_goes_unseen, "c", call.id,
          " succeeded after a failure, with no regroup");

  const auto opens_epoch = [](const CollectiveCall& each) {
    return each.previous == nullptr || each.previous->regroup;
  };
  RouteOptions common{true, true};
  for (int rank = 0; rank < call.owner->size(); ++rank) {
    CollectiveCall& other = *call.met[rank];
    const auto check = [&](bool holds, Promise promise, const char* problem) {
      require(holds, promise, "c", call.id, " succeeded with c", other.id, ", which ", problem);
    };
    check(other.owner->rank() == rank && other.signature == call.signature,
          Promise::never_wrong_data, "is a different call");
    for (int partner = 0; partner < call.owner->size(); ++partner) {
      check(other.shares[partner].sends == call.met[partner]->shares[rank].expects,
            Promise::never_wrong_data, "sends a size that is not expected");
    }
    check(other.used_with[0] == nullptr || other.used_with == call.met, Promise::never_wrong_data,
          "is also part of another collective");
    check(opens_epoch(call) ? opens_epoch(other) : call.previous->met[rank] == other.previous,
          Promise::no_loss_goes_unseen, "belongs to another step");
    other.used_with = call.met;
    common = {common.inlined && other.route_options.inlined,
              common.nccl && other.route_options.nccl};
    if (!call.taken.inlined && call.taken.nccl) {
      check(other.stage > CollectiveCall::Stage::ran, Promise::never_wrong_data, "has not run yet");
    }
  }
  require(common.inlined == call.taken.inlined && common.nccl == call.taken.nccl,
          Promise::never_wrong_data, "c", call.id, " took another route than the ranks share");
  const auto is_gone = [](const CollectiveCall* other) {
    return other != nullptr && other->owner->closing();
  };
  count(Counter::collective_after_a_leave, std::ranges::any_of(call.met, is_gone));
}

}  // namespace manyworld::detail::sim
