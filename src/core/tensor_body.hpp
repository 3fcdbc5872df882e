// TensorBody: what a defined Tensor points at.
#pragma once

#include <atomic>
#include <memory>

#include "manyworld/tensor.hpp"

namespace manyworld::detail {

class DeleterQueue;
struct Slab;

/// One allocation holds this, the shape, the strides and, for a small tensor, the elements.
struct TensorBody : TensorHeader {
  /// `owner` is the program's, and no world has been given the tensor yet.
  std::atomic<bool> needs_deleter_queue{false};
  std::shared_ptr<void> owner;
  /// Set by the thread that clears that flag, and read only when the tensor is destroyed.
  std::shared_ptr<DeleterQueue> deleter_queue;
  /// Set if this body and its elements are parts of allocations that other tensors share.
  Slab* slab = nullptr;
};

/// `tensor` must be defined. Its shape lies right after its body.
inline TensorBody& body_of(const Tensor& tensor) noexcept {
  return *(reinterpret_cast<TensorBody*>(const_cast<std::int64_t*>(tensor.shape().data())) - 1);
}

}  // namespace manyworld::detail
