// The sends and receives of a session, and how the API's arguments become one.
#include "worlds/operations.hpp"

#include "core/layout.hpp"
#include "link/description.hpp"
#include "worlds/session.hpp"

namespace manyworld::detail {
namespace {

/// Throws Exception.
void check_tensors(std::span<const Tensor> tensors) {
  if (tensors.size() > max_tensors) {
    throw_error(Errc::invalid_argument, "a message has at most ", max_tensors, " tensors, not ",
                tensors.size());
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined()) throw_error(Errc::invalid_argument, "tensor ", i, " is undefined");
    if (tensors[i].device().type != DeviceType::cpu) {
      throw_error(Errc::unavailable, "tensor ", i, " is on ", to_string(tensors[i].device()),
                  ", and only CPU tensors can travel");
    }
  }
}

Tensor packed(const Tensor& tensor, BufferPool& pool) {
  if (tensor.is_contiguous()) return tensor;
  Tensor copy = allocate_tensor(tensor.shape(), tensor.dtype(), &pool);
  copy_elements(copy, tensor);
  return copy;
}

std::unique_ptr<Error> refusal_of(const Context& context, std::string_view action, int rank,
                                  const Exception& cause) {
  return std::make_unique<Error>(
      context.error(cause.code(), rank, "cannot ", action, " rank ", rank, ": ", cause.what()));
}

}  // namespace

SendOp::SendOp(const Context& context, int rank, std::span<const Tensor> given,
               const SendOptions& options) {
  tag = options.tag;
  deadline = deadline_after(options.timeout);
  try {
    check_tensors(given);
    if (options.metadata.size() > max_metadata_bytes) {
      throw_error(Errc::invalid_argument, "metadata has at most ", max_metadata_bytes,
                  " bytes, not ", options.metadata.size());
    }
    if (given.size() == 1) {
      only_ = packed(given[0], *context.pool);
      tensors = {&only_, 1};
    } else {
      several_.reserve(given.size());
      for (const Tensor& tensor : given) several_.push_back(packed(tensor, *context.pool));
      tensors = several_;
    }
  } catch (const Exception& error) {
    refusal = refusal_of(context, "send to", rank, error);
    return;
  }
  if (!options.metadata.empty()) metadata = options.metadata;
  for (const Tensor& tensor : tensors) payload_bytes += tensor.nbytes();
  cost = message_overhead + description_bytes(metadata, tensors) +
         (context.communicator.inlines(payload_bytes) ? payload_bytes : 0);
}

Poll SendOp::poll() { return session->poll(*this); }
void SendOp::attend() { session->attend(*this, *this); }
void SendOp::request_cancel() { session->cancel(*this); }
void SendOp::abandon(bool /*detached*/) {
  if (!ended() || failure() != nullptr) session->abandon(*this);
}
SerialQueue* SendOp::callback_queue() const { return session->context().callbacks.get(); }

RecvOp::RecvOp(const Context& context, int rank, std::optional<std::span<const Tensor>> buffers,
               const RecvOptions& options)
    : into(buffers.has_value()) {
  tag = options.tag;
  deadline = deadline_after(options.timeout);
  if (!into) {
    allocator =
        options.allocator ? share_user_value(options.allocator) : context.settings.allocator;
    return;
  }
  try {
    check_tensors(*buffers);
    if (overlaps(*buffers)) {
      throw_error(Errc::invalid_argument, "some elements of the buffers overlap in memory");
    }
    value.tensors.assign(buffers->begin(), buffers->end());
  } catch (const Exception& error) {
    refusal = refusal_of(context, "receive from", rank, error);
  }
}

Poll RecvOp::poll() { return session->poll(*this); }
void RecvOp::attend() { session->attend(*this, *this); }
void RecvOp::request_cancel() { session->cancel(*this); }
void RecvOp::abandon(bool detached) { session->abandon(*this, detached); }
SerialQueue* RecvOp::callback_queue() const { return session->context().callbacks.get(); }

}  // namespace manyworld::detail
