// The checks on sends, receives and the inbox, by what a program can see of them.
#pragma once

#include "records.hpp"

namespace manyworld::detail::sim {

void on_session_started(SessionRecord& session);

/// Called just before an operation by rank is made.
void before_operation_by_rank(Participant& member, int rank);
void on_posted(SendRecord& send);
void on_posted(ReceiveRecord& receive);
/// The program has read the result.
void on_read(SendRecord& send);
void on_read_after_leave(SendRecord& send, const Result<void>& result);
/// The program is about to drop the Work unread.
void before_drop(SendRecord& send, bool at_once);
void before_drop(ReceiveRecord& receive);
/// `discard` has thrown some of the messages with this tag away.
void on_discarded(Participant& member, int rank, Tag tag);

/// A withheld send whose result is still unread when its member leaves may go after all.
[[nodiscard]] bool goes_with_the_leave(const SendRecord& send);
/// Whether it has yet to be delivered, if its session lives.
[[nodiscard]] bool is_owed(const SendRecord& send);
/// What waits unread must fit in the window.
void check_backlog(Participant& member, int rank);
/// A leave that has failed a send must say so.
void check_finished_leave(Participant& member);
/// For an ended session from which everything has been received: no whole message may be missing.
void check_leftovers(const SessionRecord& session);
/// Every world has closed: all operations have ended, no tag has a gap, and no buffer was touched.
void check_all_operations();

}  // namespace manyworld::detail::sim
