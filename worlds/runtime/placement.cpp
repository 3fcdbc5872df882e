// Placement: the part of a receive that can block.
#include "worlds/runtime/placement.hpp"

#include "core/text.hpp"
#include "core/workers.hpp"

namespace manyworld::detail {
namespace {

Tensor ask(const Allocator& allocator, const TensorSpec& spec) {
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
  return made;
}

Tensor from_pool(const Memory& memory, const TensorSpec& spec, Device device) {
  return device.type == DeviceType::cpu ? memory.on_host(spec.shape, spec.dtype)
                                        : memory.on_gpu(spec.shape, spec.dtype);
}

}  // namespace

std::vector<Tensor> Placement::make_landing(Device side) const {
  std::vector<Tensor> tensors;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const TensorSpec& spec = specs[i];
    const Device goal = buffers ? (*buffers)[i].device() : spec.device;
    if (allocator) {
      tensors.push_back(ask(*allocator, spec));
    } else if (side.type == DeviceType::cpu && goal.type != DeviceType::cpu) {
      tensors.push_back(memory.pinned(spec.shape, spec.dtype, open_gpu(goal)));
    } else {
      tensors.push_back(from_pool(memory, spec, side));
    }
  }
  return tensors;
}

std::vector<Tensor> Placement::finish() const {
  std::vector<Tensor> tensors = buffers.value_or(landed);
  for (std::size_t i = 0; i < specs.size(); ++i) {
    if (allocator) {
      tensors[i] = ask(*allocator, specs[i]);
    } else if (!buffers) {
      if (landed[i].device() == specs[i].device) continue;
      tensors[i] = from_pool(memory, specs[i], specs[i].device);
    }
    copy_tensor(tensors[i], landed[i]);
  }
  return tensors;
}

}  // namespace manyworld::detail
