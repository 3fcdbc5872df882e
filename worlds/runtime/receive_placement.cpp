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
    const auto call = [&] { made = allocator(spec); };
    spec.device.type == DeviceType::cpu ? call() : open_gpu(spec.device).run_beside_captures(call);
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

std::vector<Tensor> from_allocator(const PlacementJob& job, const Context& context) {
  std::vector<Tensor> tensors;
  tensors.reserve(job.specs.size());
  for (const SpecView& spec : job.specs) {
    tensors.push_back(ask(*job.allocator, spec, *context.deleters));
  }
  return tensors;
}

std::vector<Tensor> allocate_for(const PlacementJob& job, const Context& context) {
  if (job.allocator) return from_allocator(job, context);
  return context.memory.tensors_for(job.specs, [&](std::size_t i) {
    const Device goal = job.buffers ? (*job.buffers)[i].device() : job.specs[i].device;
    const bool pinned =
        job.may_block && job.side.type == DeviceType::cpu && goal.type != DeviceType::cpu;
    return PoolChoice{job.side, pinned ? &open_gpu(goal) : nullptr};
  });
}

/// The tensors that have landed, with copies for those that `recv` delivers on another device.
std::vector<Tensor> moved_to_own_devices(const PlacementJob& job, const Memory& memory) {
  std::vector<SpecView> specs;
  std::vector<Tensor> originals;
  for (std::size_t i = 0; i < job.specs.size(); ++i) {
    if (job.landed[i].device() == job.specs[i].device) continue;
    specs.push_back(job.specs[i]);
    originals.push_back(job.landed[i]);
  }
  const std::vector<Tensor> copies =
      memory.tensors_for(specs, [&](std::size_t i) { return PoolChoice{specs[i].device}; });
  copy_each(copies, originals);
  std::vector<Tensor> tensors = job.landed;
  auto copy = copies.begin();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].device() != job.specs[i].device) tensors[i] = *copy++;
  }
  return tensors;
}

std::vector<Tensor> copy_for(const PlacementJob& job, const Context& context) {
  if (!job.allocator && !job.buffers) return moved_to_own_devices(job, context.memory);
  std::vector<Tensor> tensors = job.allocator ? from_allocator(job, context) : *job.buffers;
  copy_each(tensors, job.landed);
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
