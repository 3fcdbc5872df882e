// PlainCall: a barrier, or a collective in place on one small, contiguous tensor in host memory.
//
// It stands in for a CollectiveCall and its Staged memory, and allocates nothing.
#pragma once

#include "collective/call.hpp"
#include "collective/reduction.hpp"

namespace manyworld::detail {

class PlainCall {
 public:
  /// Whether `request` is such a call in a world of `size` ranks, with at most `max_bytes`.
  static bool fits(const CollectiveRequest& request, int size, std::size_t max_bytes) noexcept {
    using enum CollectiveKind;
    if (request.kind == barrier) return true;
    if (request.kind != all_reduce && request.kind != broadcast && request.kind != reduce) {
      return false;
    }
    const Tensor& tensor = request.inputs[0];
    return request.root >= 0 && request.root < size && tensor.nbytes() != 0 &&
           tensor.nbytes() <= max_bytes && tensor.is_contiguous() && on_cpu(tensor);
  }

  /// The request must fit. Throws Exception if its dtype lacks its operator.
  PlainCall(const CollectiveRequest& request, int rank) : rank_(rank) {
    signature_.kind = request.kind;
    if (request.kind == CollectiveKind::barrier) return;
    tensor_ = request.inputs[0];
    signature_.dtype = tensor_.dtype();
    signature_.count = static_cast<std::uint64_t>(tensor_.numel());
    if (has_root(request.kind)) signature_.root = request.root;
    if (reduces(request.kind)) reducer_ = reducer_for(tensor_.dtype(), signature_.op = request.op);
  }

  [[nodiscard]] const Signature& signature() const noexcept { return signature_; }
  /// The request again. It refers to this object.
  [[nodiscard]] CollectiveRequest request() const noexcept {
    const std::span<const Tensor> tensors(&tensor_, tensor_.defined() ? 1 : 0);
    return {signature_.kind, tensors, tensors, signature_.root, signature_.op};
  }

  /// What goes to `peer`. For this rank itself, that is its own contribution.
  [[nodiscard]] ConstBytes outgoing(int peer) const noexcept {
    return {static_cast<const std::byte*>(tensor_.data()), bytes_between(rank_, peer)};
  }
  [[nodiscard]] std::size_t incoming_bytes(int peer) const noexcept {
    return bytes_between(peer, rank_);
  }

  /// Writes the result, from each rank's payload for this one.
  void complete(std::span<const std::byte* const> payloads) const noexcept {
    auto* const result = static_cast<std::byte*>(tensor_.data());
    if (signature_.kind == CollectiveKind::broadcast && rank_ != signature_.root) {
      std::memcpy(result, payloads[static_cast<std::size_t>(signature_.root)], tensor_.nbytes());
    } else if (reduces(signature_.kind) && incoming_bytes(rank_) != 0) {
      reducer_.combine(result, payloads, signature_.count, static_cast<int>(payloads.size()));
    }
  }

 private:
  [[nodiscard]] std::size_t bytes_between(int from, int to) const noexcept {
    if (signature_.kind == CollectiveKind::broadcast && from != signature_.root) return 0;
    if (signature_.kind == CollectiveKind::reduce && to != signature_.root) return 0;
    return tensor_.nbytes();
  }

  Signature signature_;
  /// Undefined in a barrier.
  Tensor tensor_;
  Reducer reducer_;
  int rank_;
};

}  // namespace manyworld::detail
