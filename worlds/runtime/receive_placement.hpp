// Carries out the protocol's PlacementJobs: the part of a receive that allocates, waits for a
// stream or copies.
#pragma once

#include "gpu/job_queue.hpp"
#include "protocol/effects.hpp"
#include "worlds/runtime/context.hpp"

namespace manyworld::detail {

/// Returns the tensors that the job has made or filled. It blocks only if the job `may_block`.
Result<std::vector<Tensor>> place(const PlacementJob& job, const Context& context);

/// Does that between the session's `begin_placement` and `finish_placement`.
GpuJobQueue::GpuJob placement_job(std::shared_ptr<Session> session, PlacementJob job);

}  // namespace manyworld::detail
