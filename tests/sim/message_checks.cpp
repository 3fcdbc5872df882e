// The checks on sends, receives and the inbox, by what a program can see of them.
#include "message_checks.hpp"

#include <climits>

#include "simulation.hpp"
#include "streams.hpp"
#include "worlds/runtime/session.hpp"
#include "worlds/runtime/slot.hpp"

namespace manyworld::detail::sim {
namespace {

/// Null if the process has had no such session.
SessionRecord* record_of(const Process& process, const Peer& peer) {
  if (!peer) return nullptr;
  for (Participant* member : process.participants) {
    for (SessionRecord* each = member->with(peer.rank()).latest; each != nullptr;
         each = each->previous) {
      if (each->handle == peer) return each;
    }
  }
  return nullptr;
}

/// Calls `function` for each send that another participant has made to `member` from `rank`.
template <class F>
void for_each_send_to(Participant& member, int rank, F&& function) {
  for (Participant* sender : simulation().participants) {
    if (sender->world() != member.world() || sender->rank() != rank) continue;
    for (SendRecord* send : sender->with(member.rank()).sends) function(*send);
  }
}

/// Whether anything that happened explains the error.
template <class T>
bool is_explained(const OperationRecord<T>& record, const Error& error) {
  const Process& process = *record.process;
  const auto any_closing = [&] {
    return record.owner != nullptr
               ? record.owner->closing()
               : std::ranges::any_of(process.participants, &Participant::closing);
  };
  switch (error.code) {
    case Errc::timeout:
      return now() >= record.deadline;
    case Errc::cancelled:
      return record.cancelled;
    case Errc::queue_full:
      return plan().max_pending.has_value();
    case Errc::resource_exhausted:
      return process.failure_ever_injected;
    case Errc::closed:
      return record.owner != nullptr ? record.owner->closing() : process.inbox_closed;
    case Errc::evicted:
    case Errc::replaced:
      return any_closing() || (error.peer && !error.peer.connected());
    case Errc::peer_lost:
      return !error.peer.connected();
    case Errc::peer_left:
      return error.peer && record_of(process, error.peer)->peer().closing();
    default:
      return false;
  }
}

/// `also_allowed` is a code that this operation's arguments explain.
template <class T>
void check_failure(OperationRecord<T>& record, const Error& error, const char* letter,
                   std::optional<Errc> also_allowed) {
  record.failure = error.code;
  trace(record.owner != nullptr ? record.owner->who() : Incarnation{}, letter, record.id,
        " fails with ", error.code, ": ", error.cause);
  require(record.owner == nullptr || error.world == record.owner->context().name(),
          Promise::isolation, letter, record.id, " failed with an error of world ", error.world);
  require(error.code == also_allowed || is_explained(record, error), Promise::survivors_carry_on,
          letter, record.id, " failed for no reason, with ", error.code);
  SessionRecord* session = record_of(*record.process, error.peer);
  if (session != nullptr && !session->live() && session->session->loss().code == error.code) {
    record.reports_loss_of = session;
    ++session->loss_reports;
  }
}

bool leaves_no_trace(Errc code) {
  return code == Errc::timeout || code == Errc::cancelled || code == Errc::queue_full ||
         code == Errc::too_large;
}

void check_ended(SendRecord& send) {
  send.ended = true;
  send.buffer.take_back();
  const Error* error = send.operation->failure();
  if (error == nullptr) {
    send.owner->log("m", send.id, " is sent");
    const bool confirmed = !plan().distant || plan().channels;
    if (confirmed && send.layout.bytes() > plan().inline_limit) send.arrived_whole = true;
    return;
  }
  const bool many_tensors = send.layout.tensors == Layout::max_tensors;
  check_failure(send, *error, "m", many_tensors ? std::optional(Errc::too_large) : std::nullopt);
  count(Counter::cancelled_send, error->code == Errc::cancelled);
  count(Counter::timed_out_send, error->code == Errc::timeout);
  count(Counter::refused_send, error->code == Errc::queue_full || error->code == Errc::too_large);
  if (send.withheld) return;
  if (leaves_no_trace(error->code)) {
    send.must_not_arrive = true;
    require(send.receive == nullptr && !send.ever_put_back, Promise::never_wrong_data, "m", send.id,
            " failed with ", error->code, ", but had been delivered");
  }
  if (error->code == Errc::resource_exhausted) send.may_be_missing = true;
  if (send.owner->closing() && !send.made_while_leaving && error->code != Errc::cancelled &&
      error->code != Errc::timeout) {
    send.owner->with(send.rank).send_failed_while_leaving = true;
  }
}

void check_loss_from_inbox(SessionRecord& session) {
  require(!std::exchange(session.inbox_has_reported_loss, true), Promise::no_loss_goes_unseen,
          "the inbox reported the loss of ", session.peer().who(), " twice");
  session.inbox_ever_reported_loss = true;
  count(Counter::inbox_loss);
}

/// Finds the message that a receive has got, and checks that it may have it.
void check_message(ReceiveRecord& receive, const Message& message) {
  std::deque<SendRecord>& sends = simulation().sends;
  const int number = number_of(message).value_or(0);
  require(number >= 1 && number <= std::ssize(sends), Promise::never_wrong_data, "q", receive.id,
          " got a message that was never sent");
  SendRecord& send = sends[static_cast<std::size_t>(number - 1)];
  SessionRecord* session = record_of(*receive.process, message.from);
  require(session != nullptr, Promise::never_wrong_data, "m", number, " names no sender");
  Participant& member = *session->owner;
  member.log("q", receive.id, " gets m", number);

  const auto check = [&](bool holds, Promise promise, const char* problem) {
    require(holds, promise, "m", number, ", which q", receive.id, " got, ", problem);
  };
  check(send.owner->world() == member.world() &&
            (receive.owner == nullptr || receive.owner == &member),
        Promise::isolation, "belongs to another world");
  {
    const NoShortage for_the_check(*receive.process);
    check(has_payload_of(message.tensors, number, send.layout) &&
              message.metadata == metadata_of(number, send.metadata_bytes),
          Promise::never_wrong_data, "has the wrong contents");
  }
  check(message.tag == send.tag && receive.tag.value_or(send.tag) == send.tag,
        Promise::never_wrong_data, "has another tag");
  if (send.withheld) send.session = session->other_end();
  check(send.owner == &session->peer() && send.session == session->other_end() &&
            (!receive.by_peer || receive.session == session) &&
            (receive.owner == nullptr || receive.rank == send.owner->rank()),
        Promise::never_wrong_data, "belongs to another session");
  check(send.receive == nullptr, Promise::never_wrong_data, "has been delivered before");
  check(
      !send.must_not_arrive && !(send.withheld && send.work.valid() && !goes_with_the_leave(send)),
      Promise::never_wrong_data, "had failed at its sender");
  check(receive.owner == nullptr || receive.by_peer || !session->live() ||
            session->open_to_operations_by_rank,
        Promise::no_loss_goes_unseen, "comes after a loss that was never reported");
  send.receive = &receive;
  receive.message = &send;
  receive.session = session;

  count(Counter::delivery);
  count(Counter::delivery_by_inbox, receive.owner == nullptr);
  count(Counter::delivery_into_buffers, receive.into);
  count(Counter::delivery_of_leftover, !session->live());
  count(Counter::delivery_to_replacement, send.withheld);
  count(Counter::delivery_without_host,
        session->live() && member.rank() != 0 && member.live_session(0) == nullptr);
}

void check_ended(ReceiveRecord& receive) {
  receive.ended = true;
  if (const Error* error = receive.operation->failure()) {
    check_failure(receive, *error, "q",
                  receive.into ? std::optional(Errc::mismatch) : std::nullopt);
    count(Counter::cancelled_receive, error->code == Errc::cancelled);
    count(Counter::timed_out_receive, error->code == Errc::timeout);
    count(Counter::mismatched_receive, error->code == Errc::mismatch);
    if (receive.owner != nullptr && error->code == Errc::resource_exhausted) {
      ++receive.owner->with(receive.rank).returned_messages;
    }
    if (receive.owner == nullptr && receive.reports_loss_of != nullptr) {
      check_loss_from_inbox(*receive.reports_loss_of);
    }
  } else {
    check_message(receive, receive.operation->value);
  }
  receive.buffer.take_back();
}

/// A send by Peer does not wait for the sends by rank that are withheld.
bool must_precede(const SendRecord& earlier, const SendRecord& later) {
  return earlier.session == later.session && earlier.tag == later.tag &&
         !(earlier.withheld && later.by_peer);
}

void check_order(const ReceiveRecord& receive) {
  SendRecord& send = *receive.message;
  if (send.overtaken_by != nullptr) {
    violate(Promise::never_wrong_data, {"m", send.overtaken_by->id, " was delivered ahead of m",
                                        send.id, ", which has the same tag"});
  }
  if (send.kept_by_inbox && receive.owner == nullptr) return;
  for (SendRecord* earlier : send.owner->with(send.rank).sends) {
    if (earlier == &send) break;
    if (!must_precede(*earlier, send) || earlier->first_in_line_from > receive.step) continue;
    const ReceiveRecord* other = earlier->receive;
    if (other == nullptr) {
      if (earlier->overtaken_by == nullptr) earlier->overtaken_by = &send;
    } else if ((other->owner == nullptr) == (receive.owner == nullptr) && !send.ever_put_back &&
               !earlier->ever_put_back) {
      require(other->step < receive.step, Promise::never_wrong_data, "q", receive.id, " got m",
              send.id, ", and the later q", other->id, " got the earlier m", earlier->id);
    }
  }
}

/// A loss comes after the messages that its session left, and before its successor's.
void check_inbox_order(const ReceiveRecord& receive) {
  const SessionRecord& session = *receive.session;
  const SessionRecord* previous = session.previous;
  require(!session.live() || previous == nullptr || !previous->inbox_owes_loss ||
              previous->inbox_ever_reported_loss,
          Promise::no_loss_goes_unseen, "the inbox delivered m", receive.message->id,
          " before the loss of the session before");
}

std::size_t most_bytes_held_by(const SendRecord& send, bool fetched) {
  constexpr std::size_t overhead_and_description = 512;
  const bool has_payload = fetched || send.layout.bytes() <= plan().inline_limit;
  return overhead_and_description + send.metadata_bytes + (has_payload ? send.layout.bytes() : 0);
}

}  // namespace

void check_progress(Process& process) {
  check_sessions(process);
  if (!process.unfinished_streams.empty()) check_streams(process);
  std::erase_if(process.unfinished_sends, [](SendRecord* send) {
    if (send->has_result()) check_ended(*send);
    return send->ended;
  });

  // All that have ended are looked at first, since nobody can tell their order within one job.
  std::vector<ReceiveRecord*>& receives = process.unfinished_receives;
  bool any_ended = false;
  for (ReceiveRecord* receive : receives) {
    if (!receive->has_result()) continue;
    check_ended(*receive);
    any_ended = true;
  }
  if (!any_ended) return;
  std::erase_if(receives, [](const ReceiveRecord* receive) {
    if (receive->message != nullptr) check_order(*receive);
    if (receive->message != nullptr && receive->owner == nullptr) check_inbox_order(*receive);
    return receive->ended;
  });
}

void on_session_started(SessionRecord& session) {
  count(Counter::session);
  session.owner->process().open_sessions.push_back(&session);
  session.open_to_operations_by_rank = session.previous == nullptr;
  if (session.session->ordinal() != 1) return;
  for (SendRecord* send : session.owner->with(session.peer().rank()).sends)
    send->session = &session;
}

void before_operation_by_rank(Participant& member, int rank) {
  SessionRecord* session = member.live_session(rank);
  if (session != nullptr && session->previous != nullptr && session->previous->loss_reports > 0) {
    session->open_to_operations_by_rank = true;
  }
}

void on_posted(SendRecord& send) {
  send.owner->with(send.rank).sends.push_back(&send);
  send.process->unfinished_sends.push_back(&send);
  const Error* error = send.has_result() ? send.operation->failure() : nullptr;
  if (send.by_peer || send.session == nullptr || send.made_while_leaving) return;
  send.withheld = error != nullptr && error->peer != send.session->handle;
  require(error != nullptr || send.session->open_to_operations_by_rank,
          Promise::no_loss_goes_unseen, "m", send.id,
          " went to a new session, though the loss of the last was never reported");
}

void on_posted(ReceiveRecord& receive) {
  receive.step = ++simulation().receive_steps;
  receive.process->unfinished_receives.push_back(&receive);
}

void on_read(SendRecord& send) { send.must_not_arrive = send.must_not_arrive || send.withheld; }

void on_read_after_leave(SendRecord& send, const Result<void>& result) {
  const bool delivered = send.receive != nullptr || send.ever_put_back;
  require(result || !delivered || !leaves_no_trace(result.error().code), Promise::never_wrong_data,
          "m", send.id, " was refused or given up, but had been delivered");
}

void before_drop(SendRecord& send, bool at_once) {
  std::erase(send.process->unfinished_sends, &send);
  count(Counter::dropped_send, !send.ended);
  if (send.reports_loss_of != nullptr) --send.reports_loss_of->loss_reports;
  // It may have been given up already, and now nobody will learn whether it was.
  const bool given_up = !send.ended && (send.cancelled || now() >= send.deadline);
  if (given_up || (send.withheld && !at_once)) send.may_be_missing = true;
  const bool may_fail = send.deadline != never || send.layout.tensors == Layout::max_tensors ||
                        (send.withheld ? plan().max_pending.has_value() : send.failure.has_value());
  if (may_fail) send.owner->with(send.rank).dropped_risky_send = true;
}

void before_drop(ReceiveRecord& receive) {
  const int step = ++simulation().receive_steps;
  if (SessionRecord* lost = receive.reports_loss_of) {
    --lost->loss_reports;
    if (receive.owner == nullptr) lost->inbox_has_reported_loss = false;
  }
  if (SendRecord* send = receive.message; send != nullptr && !receive.into) {
    count(Counter::put_back);
    ++receive.session->owner->with(send->owner->rank()).returned_messages;
    send->receive = nullptr;
    send->ever_put_back = true;
    send->first_in_line_from = step;
    if (receive.owner == nullptr && !receive.session->live()) {
      send->kept_by_inbox = send->may_be_missing = true;
      send->first_in_line_from = INT_MAX;
    }
  }
  if (receive.ended) return;
  count(Counter::dropped_receive);
  std::vector<ReceiveRecord*>& unfinished = receive.process->unfinished_receives;
  const bool any_into = std::ranges::any_of(unfinished, [&](const ReceiveRecord* each) {
    return each->into && each->owner == receive.owner && each->rank == receive.rank;
  });
  std::erase(unfinished, &receive);
  if (receive.owner == nullptr) return;
  ++receive.owner->with(receive.rank).returned_messages;

  // If it was matched, its message goes back. Later receives then each move up by one message, so
  // the order is kept. But a recv_into cannot move, and a member that is leaving keeps nothing.
  if (!any_into && !receive.owner->closing()) return;
  for_each_send_to(*receive.owner, receive.rank, [&](SendRecord& send) {
    if (send.receive != nullptr || receive.tag.value_or(send.tag) != send.tag) return;
    send.ever_put_back = send.ever_put_back || send.arrived_whole;
    send.first_in_line_from = INT_MAX;
  });
}

void on_discarded(Participant& member, int rank, Tag tag) {
  for_each_send_to(member, rank, [&](SendRecord& send) {
    if (send.tag == tag && send.receive == nullptr) send.may_be_missing = true;
  });
}

bool goes_with_the_leave(const SendRecord& send) { return send.withheld && send.owner->closing(); }

bool is_owed(const SendRecord& send) {
  return send.receive == nullptr && !send.must_not_arrive && !send.may_be_missing &&
         !(send.withheld && send.work.valid());
}

void check_backlog(Participant& member, int rank) {
  std::size_t largest = 0;
  std::size_t largest_fetched = 0;
  for_each_send_to(member, rank, [&](const SendRecord& send) {
    largest = std::max(largest, most_bytes_held_by(send, false));
    largest_fetched = std::max(largest_fetched, most_bytes_held_by(send, true));
  });
  const RankRecord& from = member.with(rank);
  std::size_t limit = plan().window + largest * (1 + from.wanted_messages) +
                      largest_fetched * from.returned_messages;
  if (member.process().inbox_used || plan().distant)
    limit += plan().prefetch_limit + largest_fetched;
  const std::size_t held = from.slot->status().queued_bytes;
  require(held <= limit, Promise::bounded_memory, member.who(), " holds ", held,
          " unread bytes from rank ", rank, ", with a window of ", plan().window);
}

void check_finished_leave(Participant& member) {
  for (int rank = 0; rank < member.size(); ++rank) {
    if (rank == member.rank()) continue;
    const bool cut_off = !member.with(rank).slot->cut_off().empty();
    count(Counter::cut_off_by_leave, cut_off);
    require(cut_off || !member.with(rank).send_failed_while_leaving, Promise::no_loss_goes_unseen,
            member.who(), " has left with no error, though that failed a send to rank ", rank);
  }
}

void check_leftovers(const SessionRecord& session) {
  // A message for which there was no memory counts as a gap, even if it was whole.
  if (session.owner->process().failure_ever_injected || session.other_end() == nullptr) return;
  std::array<bool, max_tags> has_gap{};
  for (const SendRecord* send : session.peer().with(session.owner->rank()).sends) {
    if (send->receive != nullptr) continue;
    // A withheld send can have gone to any later session.
    const bool is_here = send->session == session.other_end() && !send->withheld;
    if (!is_here && !send->withheld) continue;
    has_gap[send->tag] = has_gap[send->tag] || !send->arrived_whole;
    require(!is_here || has_gap[send->tag] || !is_owed(*send), Promise::survivors_carry_on, "m",
            send->id, " was lost, though it and all before it had arrived whole");
  }
}

void check_all_operations() {
  const auto check = [](const auto& record, const char* letter) {
    require(record.ended || (!record.work.valid() && record.detached.get() == nullptr),
            Promise::every_operation_ends, letter, record.id, " never ended");
    require(!record.awaits_callback, Promise::every_operation_ends, "the callback of ", letter,
            record.id, " never ran");
    require(!record.buffer.written_since_taken_back(), Promise::buffers_are_left_alone,
            "the buffer of ", letter, record.id, " was written after it had ended or was dropped");
  };
  for (const ReceiveRecord& receive : simulation().receives) check(receive, "q");
  for (const SendRecord& send : simulation().sends) {
    check(send, "m");
    if (send.overtaken_by == nullptr || !is_owed(send)) continue;
    violate(Promise::never_wrong_data,
            {"there is a gap: m", send.overtaken_by->id, " was delivered, but the earlier m",
             send.id, " of its tag was not, and its sender was not told so"});
  }
  for (const StreamRecord& stream : simulation().streams) {
    require(stream.operation.get() == nullptr, Promise::every_operation_ends,
            "a transfer on the collectives' stream never ended");
    require(!stream.buffer.written_since_taken_back(), Promise::buffers_are_left_alone,
            "a buffer on the collectives' stream was written after its transfer had ended");
  }
}

}  // namespace manyworld::detail::sim
