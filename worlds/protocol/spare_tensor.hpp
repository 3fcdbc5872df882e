// SpareTensor: memory for a session's next small message, made while the program waits for it.
#pragma once

#include <exception>
#include <vector>

#include "link/plain_frame.hpp"

namespace manyworld::detail {

/// Programs tend to send one shape again and again. Once two messages in a row have had the same
/// one, a tensor like that can stand in for the buffer that a `recv_into` would bring.
class SpareTensor {
 public:
  /// A message has come the long way, and has got tensors of its own.
  void saw(const Description& message) {
    const bool plain = message.specs.size() == 1 && message.metadata.empty() &&
                       message.payload_bytes < PlainFrame::max_bytes &&
                       message.specs[0].device.type == DeviceType::cpu;
    if (plain && message.specs[0] == spec_) {
      repeats_ = true;
      return;
    }
    forget();
    if (plain) spec_ = message.specs[0];
  }

  /// One tensor, which the caller may move out with its list. Null if there is nothing to go by, or
  /// no memory.
  std::vector<Tensor>* prepare() noexcept {
    if (tensors_.empty() && repeats_) allocate();
    return repeats_ ? &tensors_ : nullptr;
  }

  void forget() noexcept {
    repeats_ = false;
    tensors_.clear();
  }

 private:
  // The long way reports a shortage, if it lasts until a message is there.
  [[gnu::noinline]] void allocate() noexcept {
    try {
      tensors_.push_back(allocate_tensor(spec_.shape, spec_.dtype, nullptr));
    } catch (const std::exception&) {
      repeats_ = false;
    }
  }

  TensorSpec spec_;
  bool repeats_ = false;
  std::vector<Tensor> tensors_;
};

}  // namespace manyworld::detail
