// IncomingMessage: one message from its header until it is delivered.
#include "protocol/incoming_message.hpp"

#include <algorithm>

#include "core/layout.hpp"
#include "core/loan.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

bool has_spec(const Tensor& tensor, const SpecView& spec) noexcept {
  return tensor.dtype() == spec.dtype && std::ranges::equal(tensor.shape(), spec.shape);
}

}  // namespace

bool IncomingMessage::fits(std::span<const Tensor> buffers) const noexcept {
  return std::ranges::equal(buffers, description.specs, has_spec);
}

std::string IncomingMessage::describe_mismatch(std::span<const Tensor> buffers) const {
  const SpecList& specs = description.specs;
  if (buffers.size() != specs.size()) {
    return cat("it has ", specs.size(), " tensors",
               specs.empty() ? "" : ", the first " + to_string(specs[0]), ", but ", buffers.size(),
               " buffers were given",
               buffers.empty() ? "" : ", the first " + to_string(buffers[0].spec()));
  }
  const auto [buffer, spec] = std::ranges::mismatch(buffers, specs, has_spec);
  return cat("its tensor ", buffer - buffers.begin(), " is ", to_string(*spec),
             ", but the buffer is ", to_string(buffer->spec()));
}

bool IncomingMessage::can_land_in_place(Device side) const noexcept {
  const ReceiveRequest* into = into_request();
  // A channel takes one piece of memory for each tensor.
  const bool on_link = route == Route::shm || route == Route::tcp;
  const auto usable = [&](const Tensor& buffer) {
    return buffer.is_contiguous() || buffer.nbytes() == 0 ||
           (on_link && blocks_move_directly(buffer));
  };
  return into != nullptr && std::ranges::all_of(into->message.tensors, usable) && wanted_on(side);
}

bool IncomingMessage::wanted_on(Device side) const noexcept {
  if (const ReceiveRequest* into = into_request()) {
    return std::ranges::all_of(into->message.tensors, [&](const Tensor& buffer) {
      return same_place(buffer.device(), side);
    });
  }
  return std::ranges::all_of(description.specs,
                             [&](const SpecView& spec) { return spec.device == side; });
}

bool IncomingMessage::on_own_devices() const noexcept {
  return std::ranges::equal(tensors, description.specs, {}, &Tensor::device, &SpecView::device);
}

void IncomingMessage::allocate_on_heap() {
  const SpecList& specs = description.specs;
  if (specs.size() >= least_tensors_in_slab) {
    tensors = carve_slab(allocate_tensor(slab_shape(specs, {}), uint8, nullptr), specs);
    return;
  }
  tensors.reserve(specs.size());
  for (const SpecView& spec : specs) {
    tensors.push_back(allocate_tensor(spec.shape, spec.dtype, nullptr));
  }
}

void IncomingMessage::move_to(Message& message, Provenance& provenance) {
  if (!in_place) {
    for (const Tensor& tensor : tensors) {
      if (!on_cpu(tensor)) hand_over(tensor);
    }
    message.tensors = std::move(tensors);
  }
  if (!description.metadata.empty()) message.metadata = std::move(description.metadata);
  message.tag = tag;
  provenance = {sequence, cost, made_by, timed_from};
}

void IncomingMessage::restore(Message&& message, const Provenance& provenance) {
  sequence = provenance.sequence;
  cost = provenance.cost;
  made_by = provenance.made_by;
  tag = description.tag = message.tag;
  description.metadata = std::move(message.metadata);
  description.specs.clear();
  description.payload_bytes = 0;
  tensors = std::move(message.tensors);
  for (const Tensor& tensor : tensors) {
    description.specs.add({tensor.shape(), tensor.dtype(), tensor.device()});
    description.payload_bytes += tensor.nbytes();
  }
  stage = Stage::landed;
  whole = true;
}

void IncomingMessage::reset() noexcept {
  static_cast<Arrival&>(*this) = {};
  stage = Stage::offered;
  offer = 0;
  tensors.clear();
  made_by = nullptr;
  in_place = pushed = prefetched = discarded = withdraw_asked = false;
  cursor = {};
  timed_from = never;
}

}  // namespace manyworld::detail
