// How a send with GPU tensors gets ready to go.
#include "worlds/runtime/send_staging.hpp"

#include <algorithm>

#include "worlds/runtime/session.hpp"

namespace manyworld::detail {
namespace {

bool can_go_from(const Tensor& tensor, Device side) {
  // The CPU tensors that the route cannot take as they lie have been packed.
  const bool packed = tensor.is_contiguous() || on_cpu(tensor);
  return tensor.nbytes() == 0 || (packed && same_place(tensor.device(), side));
}

Result<std::vector<Tensor>> brought_to(Device side, std::span<const Tensor> tensors,
                                       const Memory& memory) {
  std::vector<Tensor> payload(tensors.begin(), tensors.end());
  std::vector<Tensor> originals;
  std::vector<SpecView> specs;
  for (const Tensor& tensor : tensors) {
    if (can_go_from(tensor, side)) continue;
    originals.push_back(tensor);
    specs.push_back({tensor.shape(), tensor.dtype(), side});
  }
  try {
    const std::vector<Tensor> copies = memory.tensors_for(specs, [&](std::size_t i) {
      const bool pinned = side.type == DeviceType::cpu;
      return PoolChoice{side, pinned ? &open_gpu(originals[i].device()) : nullptr};
    });
    copy_each(copies, originals);
    auto copy = copies.begin();
    for (Tensor& tensor : payload) {
      if (!can_go_from(tensor, side)) tensor = *copy++;
    }
  } catch (const Exception& failure) {
    return failure.error();
  }
  return payload;
}

}  // namespace

Device side_for(const SendOp& op, const Session& session) {
  std::size_t gpu_bytes = 0;
  for (const Tensor& tensor : op.tensors) gpu_bytes += on_cpu(tensor) ? 0 : tensor.nbytes();
  const bool mostly_gpu = gpu_bytes != 0 && gpu_bytes >= op.size.bytes - gpu_bytes;
  return session.routes().gpu.route && mostly_gpu ? session.context().communicator.device()
                                                  : Device{};
}

bool ready_on(Device side, const SendOp& op) {
  return !op.written && std::ranges::all_of(op.tensors, [&](const Tensor& tensor) {
    return can_go_from(tensor, side);
  });
}

GpuJobQueue::GpuJob staging_job(SendOp& op, Device side) {
  return {op.written, Ref<Operation>(op), [&op, side](const Error* failure) {
            Session& session = *op.session;
            if (!session.begin_staging(op)) return;
            session.finish_staging(op, side,
                                   failure != nullptr
                                       ? *failure
                                       : brought_to(side, op.tensors, session.context().memory));
          }};
}

}  // namespace manyworld::detail
