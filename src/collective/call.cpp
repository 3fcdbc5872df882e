// CollectiveCall: the checked arguments of one collective, and which of them passes between which
// ranks.
#include "collective/call.hpp"

#include "collective/reduction.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

using enum CollectiveKind;

bool lists_inputs(CollectiveKind kind) {
  return kind == scatter || kind == reduce_scatter || kind == all_to_all;
}
bool lists_outputs(CollectiveKind kind) {
  return kind == gather || kind == all_gather || kind == all_to_all;
}
bool leaves_root(CollectiveKind kind) { return kind == broadcast || kind == scatter; }
bool goes_to_root(CollectiveKind kind) { return kind == reduce || kind == gather; }
bool in_place(CollectiveKind kind) { return kind == reduce || kind == all_reduce; }

Bytes memory_of(const Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data()), tensor.nbytes()};
}

/// A tensor among the arguments, which can name itself in an error.
struct Argument {
  [[nodiscard]] std::string name() const {
    if (listed) return cat(role, "s[", index, "]");
    return lists_inputs(kind) || lists_outputs(kind) ? role : "the tensor";
  }
  [[nodiscard]] std::string text() const { return cat(name(), " is ", to_string(tensor->spec())); }

  const Tensor* tensor = nullptr;
  CollectiveKind kind{};
  const char* role = "";
  bool listed = false;
  std::size_t index = 0;
};

void check(const Argument& argument, const Argument& first, const Gpu*& gpu) {
  const Tensor& tensor = *argument.tensor;
  if (!tensor.defined()) throw_error(Errc::invalid_argument, argument.name(), " is undefined");
  if (tensor.dtype() != first.tensor->dtype() ||
      (argument.kind != all_to_all && tensor.numel() != first.tensor->numel())) {
    throw_error(Errc::invalid_argument, argument.text(), ", but ", first.text());
  }
  if (on_cpu(tensor) || tensor.nbytes() == 0) return;
  if (gpu == nullptr) gpu = &open_gpu(tensor.device());
  if (gpu->device() != tensor.device()) {
    throw_error(Errc::invalid_argument, argument.name(), " is on ", to_string(tensor.device()),
                " and an earlier tensor on ", to_string(gpu->device()),
                ", but a stream has one GPU");
  }
  gpu->check_pointer(tensor.data());
}

bool usable_on(const Tensor& tensor, Device side) {
  return tensor.nbytes() == 0 || (tensor.is_contiguous() && same_place(tensor.device(), side));
}

bool intersect(Bytes a, Bytes b) {
  return !a.empty() && !b.empty() && std::less()(a.data(), b.data() + b.size()) &&
         std::less()(b.data(), a.data() + a.size());
}

}  // namespace

CollectiveCall::CollectiveCall(const CollectiveRequest& request, int rank, int size) {
  const CollectiveKind kind = signature.kind = request.kind;
  if (has_root(kind) && (request.root < 0 || request.root >= size)) {
    throw_error(Errc::invalid_argument, "root ", request.root,
                " is out of range: this world has ranks 0 to ", size - 1);
  }
  const bool root = rank == request.root;
  if (root || !leaves_root(kind)) inputs.assign(request.inputs.begin(), request.inputs.end());
  if (root ? kind != broadcast : !goes_to_root(kind)) {
    outputs.assign(request.outputs.begin(), request.outputs.end());
  }

  Argument first;
  const auto check_all = [&](const std::vector<Tensor>& tensors, const char* role, bool listed,
                             std::vector<Bytes>& memory) {
    if (listed && std::cmp_not_equal(tensors.size(), size)) {
      throw_error(Errc::invalid_argument, role, "s has ", tensors.size(),
                  " tensors, but needs one for each of the ", size, " ranks");
    }
    memory.reserve(tensors.size());
    for (const Tensor& tensor : tensors) {
      const Argument argument{&tensor, kind, role, listed, memory.size()};
      if (first.tensor == nullptr) first = argument;
      check(argument, first, gpu);
      memory.push_back(memory_of(tensor));
    }
  };
  check_all(inputs, "input", lists_inputs(kind) && (root || kind != scatter), sizes.inputs);
  check_all(outputs, "output", lists_outputs(kind) && (root || kind != gather), sizes.outputs);
  if (overlaps(outputs)) {
    throw_error(Errc::invalid_argument, "some of the elements to be written overlap in memory");
  }

  if (first.tensor != nullptr) signature.dtype = first.tensor->dtype();
  if (kind == all_to_all) {
    const auto own = static_cast<std::size_t>(rank);
    if (inputs[own].numel() != outputs[own].numel()) {
      throw_error(Errc::invalid_argument, "inputs[", rank, "] is ", to_string(inputs[own].spec()),
                  ", but outputs[", rank, "], which it goes to, is ",
                  to_string(outputs[own].spec()));
    }
  } else if (first.tensor != nullptr) {
    signature.count = static_cast<std::uint64_t>(first.tensor->numel());
  }
  if (has_root(kind)) signature.root = request.root;
  if (reduces(kind)) sizes.reducer = reducer_for(signature.dtype, signature.op = request.op);
  sizes.kind = kind;
  sizes.dtype = signature.dtype;
  sizes.op = signature.op;
  sizes.root = signature.root;
}

bool CollectiveCall::all_on(Device side) const {
  const auto there = [&](const Tensor& tensor) {
    return tensor.nbytes() == 0 || same_place(tensor.device(), side);
  };
  return std::ranges::all_of(inputs, there) && std::ranges::all_of(outputs, there);
}

int input_for(const GroupCall& call, int peer) noexcept {
  if (call.inputs.empty() || (goes_to_root(call.kind) && peer != call.root)) return -1;
  return lists_inputs(call.kind) ? peer : 0;
}

int output_for(const GroupCall& call, int peer) noexcept {
  if (call.outputs.empty() || (leaves_root(call.kind) && peer != call.root)) return -1;
  return lists_outputs(call.kind) ? peer : 0;
}

Bytes outgoing(const GroupCall& call, int peer) noexcept {
  const int index = input_for(call, peer);
  return index < 0 ? Bytes() : call.inputs[static_cast<std::size_t>(index)];
}

Bytes incoming(const GroupCall& call, int peer) noexcept {
  const int index = output_for(call, peer);
  return index < 0 ? Bytes() : call.outputs[static_cast<std::size_t>(index)];
}

std::size_t largest_piece(const GroupCall& call) noexcept {
  std::size_t largest = 0;
  for (const Bytes piece : call.inputs) largest = std::max(largest, piece.size());
  for (const Bytes piece : call.outputs) largest = std::max(largest, piece.size());
  return largest;
}

Staged::Staged(const CollectiveCall& call, int rank, Device side, const Memory& memory)
    : call_(call) {
  const auto room_for = [&](const Tensor& tensor) {
    if (side.type != DeviceType::cpu) return memory.on_gpu(tensor.shape(), tensor.dtype());
    return on_cpu(tensor) ? memory.on_host(tensor.shape(), tensor.dtype())
                          : memory.pinned(tensor.shape(), tensor.dtype(), *call.gpu);
  };
  for (std::size_t i = 0; i < call.outputs.size(); ++i) {
    if (usable_on(call.outputs[i], side)) continue;
    outputs_.emplace_back(room_for(call.outputs[i]), call.outputs[i]);
    editable().outputs[i] = memory_of(outputs_.back().first);
  }

  const auto endangered = [&](std::size_t input) {
    const GroupCall& now = this->memory();
    for (std::size_t output = 0; output < now.outputs.size(); ++output) {
      const bool own_piece = std::cmp_equal(input, input_for(now, rank)) &&
                             std::cmp_equal(output, output_for(now, rank)) &&
                             now.inputs[input].data() == now.outputs[output].data();
      if (!own_piece && intersect(now.inputs[input], now.outputs[output])) return true;
    }
    return false;
  };
  for (std::size_t i = 0; i < call.inputs.size(); ++i) {
    const Tensor& input = call.inputs[i];
    if (usable_on(input, side) && !endangered(i)) continue;
    const bool shares_copy = in_place(call.signature.kind) && !outputs_.empty();
    inputs_.push_back(shares_copy ? outputs_.front().first : room_for(input));
    copy_tensor(inputs_.back(), input);
    editable().inputs[i] = memory_of(inputs_.back());
  }
}

GroupCall& Staged::editable() { return copy_ ? *copy_ : copy_.emplace(call_.sizes); }

void Staged::write_back() const {
  for (const auto& [copy, output] : outputs_) copy_tensor(output, copy);
}

}  // namespace manyworld::detail
