// Carries out the protocol's PlacementJobs.
#include "worlds/runtime/receive_placement.hpp"

#include "core/text.hpp"
#include "core/workers.hpp"
#include "worlds/runtime/session.hpp"

namespace manyworld::detail {
namespace {

Tensor ask(const Allocator& allocator, const TensorSpec& spec, DeleterQueue& deleters) {
  deleters.require_room();
  Tensor made;
  try {
    made = allocator(spec);
  } catch (...) {
    if (!std::current_exception()) throw;
    throw_error(Errc::resource_exhausted, "the allocator failed for ", to_string(spec), ": ",
                printable(current_exception_text()));
  }
  if (!made.defined() || made.spec() != spec || !made.is_contiguous()) {
    throw_error(Errc::resource_exhausted, "the allocator was asked for a contiguous ",
                to_string(spec), " and returned ",
                made.defined() ? (made.is_contiguous() ? "" : "a strided ") + to_string(made.spec())
                               : "an undefined tensor");
  }
  if (!on_cpu(made) && made.nbytes() != 0) open_gpu(made.device()).check_pointer(made.data());
  deleters.claim({&made, 1});
  return made;
}

Tensor from_pool(const Memory& memory, const TensorSpec& spec, Device device) {
  return device.type == DeviceType::cpu ? memory.on_host(spec.shape, spec.dtype)
                                        : memory.on_gpu(spec.shape, spec.dtype);
}

std::vector<Tensor> allocate_for(const PlacementJob& job, const Context& context) {
  const Memory& memory = context.memory;
  std::vector<Tensor> tensors;
  tensors.reserve(job.specs.size());
  for (std::size_t i = 0; i < job.specs.size(); ++i) {
    const TensorSpec& spec = job.specs[i];
    const Device goal = job.buffers ? (*job.buffers)[i].device() : spec.device;
    if (job.allocator) {
      tensors.push_back(ask(*job.allocator, spec, *context.deleters));
    } else if (job.may_block && job.side.type == DeviceType::cpu && goal.type != DeviceType::cpu) {
      tensors.push_back(memory.pinned(spec.shape, spec.dtype, open_gpu(goal)));
    } else {
      tensors.push_back(from_pool(memory, spec, job.side));
    }
  }
  return tensors;
}

std::vector<Tensor> copy_for(const PlacementJob& job, const Context& context) {
  const Memory& memory = context.memory;
  std::vector<Tensor> tensors = job.buffers.value_or(job.landed);
  for (std::size_t i = 0; i < job.specs.size(); ++i) {
    const TensorSpec& spec = job.specs[i];
    if (job.allocator) {
      tensors[i] = ask(*job.allocator, spec, *context.deleters);
    } else if (!job.buffers) {
      if (job.landed[i].device() == spec.device) continue;
      tensors[i] = from_pool(memory, spec, spec.device);
    }
    copy_tensor(tensors[i], job.landed[i]);
  }
  return tensors;
}

}  // namespace

Result<std::vector<Tensor>> place(const PlacementJob& job, const Context& context) {
  try {
    if (job.task == PlacementJob::Task::allocate) return allocate_for(job, context);
    if (job.task == PlacementJob::Task::copy) return copy_for(job, context);
    return std::vector<Tensor>();
  } catch (const Exception& failure) {
    return failure.error();
  } catch (const std::exception& failure) {
    return Error{.code = Errc::resource_exhausted, .cause = failure.what()};
  }
}

GpuJobQueue::GpuJob placement_job(std::shared_ptr<Session> session, PlacementJob job) {
  GpuJobQueue::GpuJob queued;
  if (auto* busy = static_cast<RecvOp*>(std::exchange(job.busy_receive, nullptr))) {
    queued.event = busy->buffers_free;
    queued.operation = Ref<Operation>(*busy);
  }
  queued.run = [session = std::move(session), job = std::move(job)](const Error* failure) {
    if (!session->begin_placement(job)) return;
    session->finish_placement(job, failure != nullptr ? *failure : place(job, session->context()));
  };
  return queued;
}

}  // namespace manyworld::detail
