// The programs in the simulated processes, which send, receive and change their minds at random.
//
// Once the faults are over they do nothing that the library may answer by ending a session.
#pragma once

#include "records.hpp"

namespace manyworld::detail::sim {

/// Sends to that rank, or does something with the Work of an earlier send.
void act_as_sender(Participant& member, int to_rank);
/// Receives from that rank or from the inbox, discards, or does something with an earlier Work.
void act_as_receiver(Participant& member, int from_rank);

/// These go by Peer if `session` is set, and otherwise by rank. The program keeps the Work.
SendRecord& send(Participant& member, int to_rank, SessionRecord* session, const Layout& layout);
ReceiveRecord& receive_any_tag(Participant& member, int from_rank, SessionRecord* session);
/// By rank and for any tag. The program polls it.
void receive_into(Participant& member, int from_rank, const Layout& layout);
ReceiveRecord& receive_from_inbox(Process& process);

/// Reads the results of all the operations that have ended.
void read_results(Process& process);
void cancel_receives(Process& process);
/// Drops its Work unread. `at_once` says that nothing has happened since it was made.
void drop(SendRecord& send, bool at_once);
/// Ends the session from this side, as the library's collectives and connector can.
void cut_off(SessionRecord& session);

/// Some bytes have arrived: the threads that wait for an operation poll it.
void poll_waiting_operations(Process& process);
/// A thread is copying or allocating with no lock held. Perhaps another one makes a call.
void maybe_interrupt(Process& process);
/// An Allocator that takes its time, and fails while memory is short.
Tensor slow_allocator(const TensorSpec& spec);

}  // namespace manyworld::detail::sim
