// Makes, views and frees tensors.
#include "manyworld/tensor.hpp"

#include <cstring>
#include <new>

#include "core/access.hpp"
#include "core/buffer_pool.hpp"
#include "core/layout.hpp"
#include "core/loan.hpp"
#include "core/tensor_body.hpp"
#include "core/text.hpp"
#include "core/user_code.hpp"

namespace manyworld {
namespace detail {

/// The start of an allocation that holds the bodies of many tensors.
struct Slab {
  std::atomic<std::size_t> bodies;
  Tensor elements;
};

namespace {

constexpr std::size_t data_alignment = 64;
/// As CUDA's allocations have.
constexpr std::size_t gpu_alignment = 256;

Extent checked_extent(Dims shape, DType dtype) {
  if (shape.size() > max_dimensions) {
    throw_error(Errc::invalid_argument, "a tensor has at most ", max_dimensions,
                " dimensions, not ", shape.size());
  }
  const std::optional<Extent> extent = extent_of(shape, dtype);
  if (!extent) {
    throw_error(Errc::invalid_argument, "there is no tensor ", to_string(dtype), shape,
                ": a dimension is negative, the size overflows, or the dtype has no bits");
  }
  return *extent;
}

std::size_t body_bytes(Dims shape) { return sizeof(TensorBody) + 2 * shape.size_bytes(); }

void* allocate_bodies(std::size_t bytes) {
  // This form of `new` bypasses the memory reserve, which a message's tensors would soon use up.
  void* memory = ::operator new(bytes, std::nothrow);
  if (memory == nullptr) throw_error(Errc::resource_exhausted, "cannot allocate ", bytes, " bytes");
  return memory;
}

/// `memory` has `body_bytes(shape)`.
TensorBody* body_at(void* memory, Dims shape, Dims strides, DType dtype, Extent extent) {
  const std::size_t rank = shape.size();
  auto* body = new (memory) TensorBody;
  auto* dims = reinterpret_cast<std::int64_t*>(body + 1);
  std::int64_t dense = 1;
  for (std::size_t d = rank; d-- > 0;) {
    dims[d] = shape[d];
    dims[rank + d] = strides.empty() ? dense : strides[d];
    if (shape[d] != 1 && dims[rank + d] != dense && extent.numel != 0) body->contiguous = false;
    dense *= std::max<std::int64_t>(shape[d], 1);
  }
  body->dtype = dtype;
  body->numel = extent.numel;
  body->nbytes = extent.nbytes;
  body->shape = {dims, rank};
  body->strides = {dims + rank, rank};
  return body;
}

TensorBody* make_body(Dims shape, Dims strides, DType dtype, Extent extent,
                      std::size_t inline_bytes) {
  std::size_t room = inline_bytes == 0 ? 0 : inline_bytes + data_alignment;
  auto* memory = static_cast<std::byte*>(allocate_bodies(body_bytes(shape) + room));
  TensorBody* body = body_at(memory, shape, strides, dtype, extent);
  if (inline_bytes != 0) {
    void* data = memory + body_bytes(shape);
    body->data = std::align(data_alignment, inline_bytes, data, room);
  }
  return body;
}

/// What a tensor of `bytes` takes of a slab.
std::size_t room_in_slab(std::size_t bytes, Device device) {
  const std::size_t alignment = device.type == DeviceType::cpu ? data_alignment : gpu_alignment;
  return (bytes + alignment - 1) / alignment * alignment;
}

Tensor wrap(const TensorBody* body) {
  return Access::handle<Tensor>(static_cast<const TensorHeader*>(body));
}

void require_cpu(const Tensor& tensor) {
  if (!tensor.defined()) throw_error(Errc::invalid_argument, "the tensor is undefined");
  if (tensor.device().type != DeviceType::cpu) {
    throw_error(Errc::invalid_argument, "the tensor is on ", to_string(tensor.device()),
                ", not on the CPU");
  }
}

}  // namespace

constinit const TensorHeader undefined_tensor{};

// NOLINTNEXTLINE(misc-no-recursion): the elements of a slab are not in a slab themselves.
void destroy(const TensorHeader* header) noexcept {
  auto* body = static_cast<TensorBody*>(const_cast<TensorHeader*>(header));
  if (Slab* slab = body->slab) {
    body->~TensorBody();
    if (slab->bodies.fetch_sub(1, std::memory_order_acq_rel) != 1) return;
    slab->~Slab();
    return ::operator delete(slab);
  }
  if (body->deleter_queue) {
    body->deleter_queue->dispose(std::move(body->owner), body->nbytes);
  } else if (body->owner) {
    dispose(std::move(body->owner));
  }
  body->~TensorBody();
  ::operator delete(body);
}

void hand_over(const Tensor& tensor) noexcept {
  const TensorBody& body = body_of(tensor);
  const TensorBody& holder = body.slab != nullptr ? body_of(body.slab->elements) : body;
  auto* loan = std::get_deleter<EndOfLoan>(holder.owner);
  if (loan != nullptr && !loan->handed_over) loan->handed_over = true;
}

// For manyworld/torch.hpp, which declares it.
MANYWORLD_API const std::shared_ptr<void>& owner_of(const Tensor& tensor) noexcept {
  return body_of(tensor).owner;
}

Tensor allocate_tensor(Dims shape, DType dtype, BufferPool* pool) {
  const Extent extent = checked_extent(shape, dtype);
  if (extent.nbytes < BufferPool::smallest) {
    return wrap(make_body(shape, {}, dtype, extent, extent.nbytes));
  }
  return tensor_in(shape, dtype, {}, [&](std::size_t bytes) {
    return pool != nullptr ? pool->take(bytes, BufferPool::map) : BufferPool::map(bytes);
  });
}

Tensor tensor_in(Dims shape, DType dtype, Device device,
                 const std::function<std::shared_ptr<void>(std::size_t)>& allocate) {
  const Extent extent = checked_extent(shape, dtype);
  std::shared_ptr<void> memory = extent.nbytes != 0 ? allocate(extent.nbytes) : nullptr;
  TensorBody* body = make_body(shape, {}, dtype, extent, 0);
  body->device = device;
  body->data = memory.get();
  body->owner = std::move(memory);
  return wrap(body);
}

Shape slab_shape(std::span<const SpecView> specs, Device device) {
  std::size_t bytes = 0;
  for (const SpecView& spec : specs) {
    bytes += room_in_slab(checked_extent(spec.shape, spec.dtype).nbytes, device);
  }
  return {static_cast<std::int64_t>(bytes)};
}

std::vector<Tensor> carve_slab(Tensor slab, std::span<const SpecView> specs) {
  std::vector<Tensor> tensors;
  if (specs.empty()) return tensors;
  tensors.reserve(specs.size());
  std::size_t bytes = sizeof(Slab);
  for (const SpecView& spec : specs) bytes += body_bytes(spec.shape);
  auto* shared = new (allocate_bodies(bytes)) Slab{specs.size(), std::move(slab)};

  // Nothing throws from here on, since `slab_shape` has checked the specs.
  auto* next_body = reinterpret_cast<std::byte*>(shared + 1);
  auto* next_data = static_cast<std::byte*>(shared->elements.data());
  for (const SpecView& spec : specs) {
    const Extent extent = extent_of(spec.shape, spec.dtype).value_or(Extent{});
    TensorBody* body = body_at(next_body, spec.shape, {}, spec.dtype, extent);
    body->slab = shared;
    body->device = shared->elements.device();
    body->data = extent.nbytes != 0 ? next_data : nullptr;
    tensors.push_back(wrap(body));
    next_body += body_bytes(spec.shape);
    next_data += room_in_slab(extent.nbytes, body->device);
  }
  return tensors;
}

}  // namespace detail

using detail::throw_error;

Tensor Tensor::zeros(const Shape& shape, DType dtype) {
  Tensor tensor = detail::allocate_tensor(shape, dtype, nullptr);
  if (tensor.nbytes() != 0) std::memset(tensor.data(), 0, tensor.nbytes());
  return tensor;
}

Tensor Tensor::adopt(void* data, std::shared_ptr<void> owner, const Shape& shape, DType dtype,
                     const Strides& strides, Device device) {
  const detail::Extent extent = detail::checked_extent(shape, dtype);
  if (!strides.empty() && strides.size() != shape.size()) {
    throw_error(Errc::invalid_argument, "shape ", shape, " does not go with strides ", strides);
  }
  if (extent.numel != 0) {
    if (data == nullptr) throw_error(Errc::invalid_argument, "a tensor with elements needs memory");
    if (!strides.empty()) {
      const auto reach = detail::reach_of(shape, strides);
      if (!reach || !detail::extent_of(Shape{reach->high - reach->low + 1}, dtype)) {
        throw_error(Errc::invalid_argument, "strides ", strides, " overflow");
      }
    }
  }
  detail::TensorBody* body = detail::make_body(shape, strides, dtype, extent, 0);
  body->data = data;
  body->device = device;
  body->needs_deleter_queue.store(owner != nullptr, std::memory_order_relaxed);
  body->owner = std::move(owner);
  Tensor tensor = detail::wrap(body);
  if (!tensor.is_contiguous() && detail::element_bytes(dtype) == 0) {
    throw_error(Errc::invalid_argument, "a tensor of packed ", to_string(dtype),
                " elements must be contiguous");
  }
  return tensor;
}

Tensor Tensor::borrow(void* data, const Shape& shape, DType dtype, const Strides& strides,
                      Device device) {
  return adopt(data, nullptr, shape, dtype, strides, device);
}

TensorSpec Tensor::spec() const {
  return {Shape(shape().begin(), shape().end()), dtype(), device()};
}

std::span<std::byte> Tensor::bytes() const {
  detail::require_cpu(*this);
  if (!is_contiguous()) {
    throw_error(Errc::invalid_argument, "the tensor is not contiguous; clone() it first");
  }
  return {static_cast<std::byte*>(data()), nbytes()};
}

void Tensor::require_dtype(DType dtype) const {
  if (defined() && dtype != this->dtype()) {
    throw_error(Errc::invalid_argument, "the tensor holds ", to_string(this->dtype()), ", not ",
                to_string(dtype));
  }
}

Tensor Tensor::view(const Shape& shape, const Strides& strides, std::int64_t offset) const {
  if (!defined()) throw_error(Errc::invalid_argument, "the tensor is undefined");
  if (is_blocks()) {
    throw_error(Errc::invalid_argument, "blocks have no view; view their pool, or clone() them");
  }
  const auto element = static_cast<std::int64_t>(detail::element_bytes(dtype()));
  const auto keep = std::make_shared<Tensor>(*this);
  if (detail::checked_extent(shape, dtype()).numel == 0) {
    return adopt(data(), keep, shape, dtype(), strides, device());
  }
  bool inside = numel() != 0 && (element != 0 || offset == 0);
  if (inside) {
    const Tensor unshifted = adopt(data(), nullptr, shape, dtype(), strides, device());
    const auto inner = detail::reach_of(unshifted.shape(), unshifted.strides());
    const auto outer = detail::reach_of(this->shape(), this->strides());
    inside =
        inner && outer && offset >= outer->low - inner->low && offset <= outer->high - inner->high;
  }
  if (!inside) {
    throw_error(Errc::invalid_argument, "a view of shape ", shape, " at offset ", offset,
                " does not fit in ", to_string(spec()));
  }
  return adopt(static_cast<std::byte*>(data()) + offset * element, keep, shape, dtype(), strides,
               device());
}

}  // namespace manyworld
