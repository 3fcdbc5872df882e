// Parcel: one incoming message, from its header until it is delivered, and the memory it lands in.
#include "worlds/runtime/parcel.hpp"

#include <algorithm>

#include "core/layout.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

bool has_spec(const Tensor& tensor, const TensorSpec& spec) noexcept {
  return tensor.dtype() == spec.dtype && std::ranges::equal(tensor.shape(), spec.shape);
}

}  // namespace

bool Parcel::fits(std::span<const Tensor> buffers) const noexcept {
  return std::ranges::equal(buffers, description.specs, has_spec);
}

std::string Parcel::describe_mismatch(std::span<const Tensor> buffers) const {
  const std::vector<TensorSpec>& specs = description.specs;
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

bool Parcel::can_land_in_place(Device side) const noexcept {
  return op() != nullptr && op()->into &&
         std::ranges::all_of(op()->value.tensors, &Tensor::is_contiguous) && wanted_on(side);
}

bool Parcel::wanted_on(Device side) const noexcept {
  if (op() != nullptr && op()->into) {
    return std::ranges::all_of(op()->value.tensors, [&](const Tensor& buffer) {
      return same_place(buffer.device(), side);
    });
  }
  return std::ranges::all_of(description.specs,
                             [&](const TensorSpec& spec) { return spec.device == side; });
}

bool Parcel::on_own_devices() const noexcept {
  return std::ranges::equal(tensors, description.specs, {}, &Tensor::device, &TensorSpec::device);
}

void Parcel::land_on_host(const Memory& memory) {
  in_place = can_land_in_place({});
  if (in_place) return;
  tensors.clear();
  tensors.reserve(description.specs.size());
  try {
    for (const TensorSpec& spec : description.specs)
      tensors.push_back(memory.on_host(spec.shape, spec.dtype));
  } catch (...) {
    tensors.clear();  // Reporting the failure needs memory too.
    throw;
  }
}

void Parcel::fill(Message& message, Provenance& provenance) {
  if (!in_place) message.tensors = std::move(tensors);
  if (!description.metadata.empty()) message.metadata = std::move(description.metadata);
  message.tag = tag;
  provenance = {sequence, cost, made_by};
}

void Parcel::refill(Message&& message, const Provenance& provenance) {
  sequence = provenance.sequence;
  cost = provenance.cost;
  made_by = provenance.made_by;
  tag = description.tag = message.tag;
  description.metadata = std::move(message.metadata);
  description.specs.clear();
  description.payload_bytes = 0;
  tensors = std::move(message.tensors);
  for (const Tensor& tensor : tensors) {
    description.specs.push_back(tensor.spec());
    description.payload_bytes += tensor.nbytes();
  }
  stage = Stage::landed;
  whole = true;
}

void Parcel::reset() noexcept {
  static_cast<Arrival&>(*this) = {};
  stage = Stage::offered;
  offer = 0;
  tensors.clear();
  made_by = nullptr;
  in_place = prefetched = discarded = withdraw_asked = false;
  cursor = {};
  arrived = never;
}

}  // namespace manyworld::detail
