// How a send with GPU tensors gets ready to go.
//
// It is held in the queue until its stream has reached it, so that nothing is offered, launched or
// timed while a kernel still writes it. Then its tensors are brought to one side: all on the
// world's GPU if the session has a route for that, and otherwise all in host memory.
#pragma once

#include "gpu/job_queue.hpp"
#include "worlds/runtime/operations.hpp"

namespace manyworld::detail {

/// Where the payload of a held send is to leave from.
Device side_for(const SendOp& op, const Session& session);
/// Whether it can leave from there now, with no waiting and no copy.
bool ready_on(Device side, const SendOp& op);
/// Waits for its stream and copies its tensors, between the session's `begin_staging` and
/// `finish_staging`.
GpuJobQueue::GpuJob staging_job(SendOp& op, Device side);

}  // namespace manyworld::detail
