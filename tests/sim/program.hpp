// The programs in the simulated processes, which send, receive and change their minds at random.
#pragma once

#include "scene.hpp"

namespace manyworld::detail::sim {

void send(Node& node, int to_rank);
void receive(Node& node, int from_rank, std::optional<Tag> tag);

/// Sends to that rank, or cancels a recent send.
void act_as_sender(Node& node, int to_rank);
/// Receives from that rank, or cancels, drops or discards.
void act_as_receiver(Node& node, int from_rank);

/// The next collective, or a regroup if the last call has failed. After the `last`, it leaves.
void call_next(Node& node, bool last = false);
/// Mostly that, but it may also cancel, regroup for no reason, or call something else than the
/// rest.
void act_in_collectives_soon(Node& node);
void on_call_ended(const Call& call);

}  // namespace manyworld::detail::sim
