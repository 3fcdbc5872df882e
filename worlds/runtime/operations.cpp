// The operations behind the Works of a session, and how the API's arguments become one.
#include "worlds/runtime/operations.hpp"

#include <algorithm>

#include "core/block_map.hpp"
#include "core/layout.hpp"
#include "core/memory_reserve.hpp"
#include "link/description.hpp"
#include "worlds/runtime/dropped_work.hpp"
#include "worlds/runtime/session.hpp"

namespace manyworld::detail {
namespace {

/// Returns the GPU that some of them have elements on, or null. Throws Exception.
const Gpu* check_tensors(std::span<const Tensor> tensors) {
  const Gpu* gpu = nullptr;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    if (!tensor.defined()) throw_error(Errc::invalid_argument, "tensor ", i, " is undefined");
    if (on_cpu(tensor) || tensor.nbytes() == 0) continue;
    if (gpu == nullptr) gpu = &open_gpu(tensor.device());
    if (gpu->device() != tensor.device()) {
      throw_error(Errc::invalid_argument, "tensor ", i, " is on ", to_string(tensor.device()),
                  " and an earlier one on ", to_string(gpu->device()),
                  ", but a stream has one GPU");
    }
    gpu->check_pointer(tensor.data());
  }
  return gpu;
}

/// Throws Exception.
void check_size(const MessageSize& size, const Context& context) {
  const MessageSize limits = context.session_options.limits;
  if (size.within(limits)) return;
  // No option can allow these, so the call itself is wrong.
  if (size.tensors > max_tensors) {
    throw_error(Errc::invalid_argument, "a message has at most ", max_tensors, " tensors, not ",
                size.tensors);
  }
  if (size.metadata_bytes > max_metadata_bytes) {
    throw_error(Errc::invalid_argument, "metadata has at most ", max_metadata_bytes, " bytes, not ",
                size.metadata_bytes);
  }
  throw_error(Errc::too_large, describe_excess(size, limits, "this member's"));
}

/// The usual case, in which no check can fail.
bool is_one_plain_buffer(std::span<const Tensor> buffers, const Context& context) {
  return buffers.size() == 1 && buffers[0].defined() && on_cpu(buffers[0]) &&
         buffers[0].is_contiguous() && size_of({}, buffers).within(context.session_options.limits);
}

/// The test for the tensors that must be copied together before they go.
auto needs_packing(const Context& context) {
  // A channel takes one piece of memory for each tensor.
  return [on_link = !context.communicator.host_group()](const Tensor& tensor) {
    return !tensor.is_contiguous() && on_cpu(tensor) && !(on_link && blocks_move_directly(tensor));
  };
}

std::unique_ptr<Error> refusal_of(const Context& context, std::string_view action, int rank,
                                  const Error& cause) {
  return std::make_unique<Error>(
      context.error(cause.code, rank, "cannot ", action, " rank ", rank, ": ", cause.cause));
}

class SentOp final : public PlainOperation<void>, public Recycled<SentOp> {
 public:
  explicit SentOp(const std::shared_ptr<SerialQueue>& queue) : PlainOperation(queue) {
    publish_unshared();
  }
};

class RefusedOp final : public PlainOperation<void> {
 public:
  explicit RefusedOp(const Context& context)
      : PlainOperation(context.callbacks), warning_(context.unread_refusal_warning) {}

 private:
  void abandon(bool /*detached*/) override { warning_->write(*failure()); }

  std::shared_ptr<UnreadRefusalWarning> warning_;
};

}  // namespace

Work<void> refused_work(const Context& context, Error error) {
  auto* op = new RefusedOp(context);
  op->fail(std::move(error));
  return Work<void>(op);
}

Work<void> sent_work(const Context& context) { return Work<void>(new SentOp(context.callbacks)); }

Result<std::vector<Tensor>> copies_of(std::span<const Tensor> tensors, const Memory& memory) {
  try {
    std::vector<SpecView> specs;
    specs.reserve(tensors.size());
    for (const Tensor& tensor : tensors)
      specs.push_back({tensor.shape(), tensor.dtype(), tensor.device()});
    std::vector<Tensor> copies =
        memory.tensors_for(specs, [&](std::size_t i) { return PoolChoice{specs[i].device}; });
    copy_each(copies, tensors);
    return copies;
  } catch (const Exception& failure) {
    return failure.error();
  }
}

SendOp::SendOp(const Context& context, int rank, std::span<const Tensor> given,
               const SendOptions& options) {
  tag = options.tag;
  deadline = deadline_after(options.timeout);
  size = size_of(options.metadata, given);
  copies_if_dropped = !options.borrow && size.bytes != 0;
  try {
    check_size(size, context);
    if (const Gpu* gpu = check_tensors(given)) {
      written = gpu->mark(options.stream);
      held = true;
    }
    context.deleters->claim(given);
    // What is left of the reserve is for ending the operations that exist.
    if (!refill_memory_reserve()) throw std::bad_alloc();
    if (!options.metadata.empty()) metadata = options.metadata;
  } catch (const Exception& thrown) {
    refusal = refusal_of(context, "send to", rank, thrown.error());
    return;
  } catch (const std::bad_alloc&) {
    refusal = refusal_of(context, "send to", rank,
                         {.code = Errc::resource_exhausted, .cause = "out of memory"});
    return;
  }
  if (given.size() == 1) {
    only_ = given[0];
    tensors = {&only_, 1};
  } else {
    several_.assign(given.begin(), given.end());
    tensors = several_;
  }
  strided = std::ranges::any_of(tensors, needs_packing(context));
  payload = tensors;
}

void SendOp::pack(const Context& context, int rank, const MessageSize& peer_limits) {
  if (!size.within(peer_limits)) {
    refusal = std::make_unique<Error>(
        too_large_for_peer(context.session_options, rank, size, peer_limits));
    return;
  }
  started = Clock::now();
  const auto is_packed = needs_packing(context);
  if (std::ranges::all_of(tensors, is_packed)) copies_if_dropped = false;
  try {
    for (Tensor& tensor : own_tensors()) {
      if (!is_packed(tensor)) continue;
      Tensor copy = context.memory.on_host(tensor.shape(), tensor.dtype());
      copy_elements(copy, tensor);
      tensor = std::move(copy);
    }
  } catch (const Exception& thrown) {
    refusal = refusal_of(context, "send to", rank, thrown.error());
  }
}

void SendOp::keep_copies(const Context& context, int rank) {
  if (Result<std::vector<Tensor>> copies = copy_tensors(context.memory)) {
    swap_tensors(*copies);
  } else {
    refusal = refusal_of(context, "send to", rank, copies.error());
  }
}

Result<std::vector<Tensor>> SendOp::copy_tensors(const Memory& memory) const {
  try {
    if (written) written->wait();
  } catch (const Exception& failure) {
    return failure.error();
  }
  return copies_of(tensors, memory);
}

void SendOp::replace_payload(std::vector<Tensor> staged) {
  staged_ = std::move(staged);
  payload = staged_;
}

void SendOp::swap_tensors(std::vector<Tensor>& copies) noexcept {
  const std::span<Tensor> own = own_tensors();
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (i < staged_.size() && staged_[i].data() == own[i].data()) staged_[i] = copies[i];
    std::swap(own[i], copies[i]);
  }
  copies_if_dropped = false;
}

Poll SendOp::poll() { return session->poll(this); }
void SendOp::mark_sleeping() { session->mark_sleeping(*this, *this, *this); }
void SendOp::request_cancel() { session->cancel(*this); }
void SendOp::abandon(bool /*detached*/) {
  if (!ended() || failure() != nullptr) abandon_send(*this);
}
SerialQueue* SendOp::callback_queue() const { return session->context().callbacks.get(); }

RecvOp::RecvOp(const Context& context, int rank,
               const std::optional<std::span<const Tensor>>& buffers, const RecvOptions& options)
    : ReceiveRequest(value) {
  into = buffers.has_value();
  tag = options.tag;
  deadline = deadline_after(options.timeout);
  if (!into && !options.allocator && options.stream.handle == nullptr) {
    allocator = context.settings.allocator;
    return;
  }
  try {
    if (!into) {
      if (const Gpu* gpu = context.communicator.gpu()) gpu->refuse_capture(options.stream);
      if (options.allocator) context.deleters->require_room();
      allocator = options.allocator ? share_user_value(options.allocator, context.deleters)
                                    : context.settings.allocator;
      return;
    }
    if (is_one_plain_buffer(*buffers, context)) {
      context.deleters->claim(buffers->first(1));
      value.tensors.reserve(1);
      value.tensors.push_back(buffers->front());
      return;
    }
    check_size(size_of({}, *buffers), context);
    if (const Gpu* gpu = check_tensors(*buffers)) buffers_free = gpu->mark(options.stream);
    buffers_busy = buffers_free != nullptr;
    refuse_repeated_blocks(*buffers);
    if (overlaps(*buffers)) {
      throw_error(Errc::invalid_argument, "some elements of the buffers overlap in memory");
    }
    context.deleters->claim(*buffers);
    value.tensors.assign(buffers->begin(), buffers->end());
  } catch (const Exception& thrown) {
    refusal = refusal_of(context, "receive from", rank, thrown.error());
  }
}

Poll RecvOp::poll() { return session->poll(this); }
void RecvOp::mark_sleeping() { session->mark_sleeping(*this, *this, *this); }
void RecvOp::request_cancel() { session->cancel(*this); }
void RecvOp::abandon(bool detached) { abandon_receive(*this, detached); }
SerialQueue* RecvOp::callback_queue() const { return session->context().callbacks.get(); }

}  // namespace manyworld::detail
