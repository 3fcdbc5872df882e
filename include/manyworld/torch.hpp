// Opt-in: sends and receives libtorch's tensors, with torch's current stream and allocator.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "manyworld/world.hpp"

namespace manyworld {
namespace detail {

/// What `Tensor::adopt` was given, or the library's own hold on the memory.
MANYWORLD_API const std::shared_ptr<void>& owner_of(const Tensor& tensor) noexcept;

// torch's own table comes only with the header of every operator, which is slow to compile.
inline constexpr auto torch_dtypes = std::to_array<std::pair<c10::ScalarType, DType>>({
    {c10::kFloat, float32},
    {c10::kHalf, float16},
    {c10::kBFloat16, bfloat16},
    {c10::kDouble, float64},
    {c10::kLong, int64},
    {c10::kInt, int32},
    {c10::kShort, int16},
    {c10::kChar, int8},
    {c10::kByte, uint8},
    {c10::kUInt16, uint16},
    {c10::kUInt32, uint32},
    {c10::kUInt64, uint64},
    {c10::kBool, boolean},
    {c10::kComplexHalf, {DTypeCode::complex, 32}},
    {c10::kComplexFloat, complex64},
    {c10::kComplexDouble, complex128},
    {c10::kFloat8_e4m3fn, float8_e4m3fn},
    {c10::kFloat8_e4m3fnuz, {DTypeCode::float8_e4m3fnuz, 8}},
    {c10::kFloat8_e5m2, float8_e5m2},
    {c10::kFloat8_e5m2fnuz, {DTypeCode::float8_e5m2fnuz, 8}},
    {c10::kFloat8_e8m0fnu, {DTypeCode::float8_e8m0fnu, 8}},
    {c10::kFloat4_e2m1fn_x2, {DTypeCode::float4_e2m1fn, 4, 2}},
});

[[noreturn]] inline void refuse_for_torch(std::string cause) {
  throw Exception({.code = Errc::invalid_argument, .cause = std::move(cause)});
}

inline c10::Device torch_device(Device device) {
  if (device.type == DeviceType::cpu) return {c10::kCPU};
  if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA)) {
    throw Exception({.code = Errc::unavailable,
                     .cause = "this libtorch has no CUDA, so it cannot use " + to_string(device)});
  }
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device.index)};
}

inline c10::TensorOptions torch_options(DType dtype, Device device) {
  const auto* found = std::ranges::find(torch_dtypes, dtype, [](auto row) { return row.second; });
  if (found == torch_dtypes.end()) refuse_for_torch("torch has no dtype " + to_string(dtype));
  return c10::TensorOptions(found->first).device(torch_device(device));
}

inline c10::Stream current_torch_stream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

/// The stream in which received tensors are allocated. torch hands out a freed block at once within
/// its stream, while kernels may still use it, so this is one that the program's kernels are not
/// in.
inline c10::Stream torch_allocation_stream(c10::Device device) {
  // torch hands out the 32 streams of each priority in turn, and programs use 0 and -1.
  constexpr int rarely_used_priority = -3;
  static std::mutex mutex;
  static auto& streams = *new std::map<c10::DeviceIndex, c10::Stream>();
  const std::lock_guard lock(mutex);
  if (!streams.contains(device.index())) {
    const auto* backend = c10::impl::getDeviceGuardImpl(device.type());
    streams.emplace(device.index(), backend->getNewStream(device, rarely_used_priority));
  }
  return streams.at(device.index());
}

/// A libtorch that does not show a stream's handle leaves only one way to order with it.
template <class TorchStream>
Stream handle_or_wait(const TorchStream& stream) {
  if constexpr (requires { stream.native_handle(); }) {
    return {stream.native_handle()};
  } else {
    stream.synchronize();
    return {};
  }
}

/// Throws unless `tensor` is plain strided memory that the library can reach. Returns its dtype.
inline DType check_torch_tensor(const at::Tensor& tensor) {
  if (!tensor.defined()) refuse_for_torch("the torch tensor is undefined");
  if (tensor.is_nested()) refuse_for_torch("the torch tensor is nested; unbind() it first");
  if (tensor.layout() != c10::kStrided) {
    refuse_for_torch(
        c10::str("the torch tensor has the layout ", tensor.layout(), "; use to_dense() first"));
  }
  if (!tensor.is_cpu() && !tensor.is_cuda()) {
    refuse_for_torch("the torch tensor is on " + tensor.device().str() + ", not on cpu or cuda");
  }
  const auto* found =
      std::ranges::find(torch_dtypes, tensor.scalar_type(), [](auto row) { return row.first; });
  if (found == torch_dtypes.end()) {
    refuse_for_torch(c10::str("a torch tensor of ", tensor.scalar_type(), " has no DType"));
  }
  return found->second;
}

/// Whether torch's values differ from what is in memory.
inline bool is_lazy(const at::Tensor& tensor) {
  return tensor.is_conj() || tensor.is_neg() || tensor._is_zerotensor();
}

/// It is a deleter so that `to_torch` can recognise it.
struct TorchOwner {
  at::Tensor tensor;
  /// The tensor can be pointed at other memory while an operation runs.
  c10::Storage storage;
  /// It is from `torch_allocation_stream`, so torch must be told of each stream that uses it.
  bool needs_recording = false;

  void operator()(const void* /*data*/) const noexcept {}
};

inline Tensor share_torch_memory(const at::Tensor& tensor, DType dtype, const void* data,
                                 bool needs_recording = false) {
  void* memory = const_cast<void*>(data);
  return Tensor::adopt(
      memory, std::shared_ptr<void>(memory, TorchOwner{tensor, tensor.storage(), needs_recording}),
      tensor.sizes().vec(), dtype, tensor.strides().vec(),
      tensor.is_cuda() ? cuda(tensor.get_device()) : Device{});
}

template <class Convert>
auto convert_each(const auto& tensors, Convert convert) {
  std::vector<decltype(convert(tensors[0]))> converted;
  converted.reserve(tensors.size());
  for (const auto& tensor : tensors) converted.push_back(convert(tensor));
  return converted;
}

}  // namespace detail

/// The values of `tensor`, to be read. The result shares its memory and keeps it alive; only a
/// conjugated or negated view is copied, on torch's current stream. Gradients do not travel. Throws
/// Exception for a tensor that is undefined, sparse, nested, quantised, or not on a CPU or CUDA.
inline Tensor from_torch(const at::Tensor& tensor) {
  const DType dtype = detail::check_torch_tensor(tensor);
  const at::Tensor plain = detail::is_lazy(tensor) ? tensor.detach().clone() : tensor;
  return detail::share_torch_memory(plain, dtype, plain.const_data_ptr());
}

/// The memory of `tensor`, to be written by `recv_into` or a collective. Throws as `from_torch`
/// does, and for a conjugated or negated view.
inline Tensor torch_buffer(const at::Tensor& tensor) {
  const DType dtype = detail::check_torch_tensor(tensor);
  if (detail::is_lazy(tensor)) {
    detail::refuse_for_torch(
        "the torch tensor is a conjugated, negated or zero view, so it cannot be written");
  }
  return detail::share_torch_memory(tensor, dtype, tensor.mutable_data_ptr());
}

/// A torch tensor that shares the memory of `tensor` and keeps it alive. Memory that came from
/// torch gives the original tensor; any other cannot be resized. Throws Exception for blocks, for a
/// negative stride, or for a dtype or a device that torch lacks.
inline at::Tensor to_torch(const Tensor& tensor) {
  if (!tensor.defined()) detail::refuse_for_torch("the tensor is undefined");
  if (tensor.is_blocks()) {
    detail::refuse_for_torch(
        "torch cannot share scattered blocks; use their pool, or clone() them");
  }
  const c10::IntArrayRef shape(tensor.shape().data(), tensor.shape().size());
  const c10::IntArrayRef strides(tensor.strides().data(), tensor.strides().size());
  if (const auto* owner = std::get_deleter<detail::TorchOwner>(detail::owner_of(tensor))) {
    const at::Tensor& original = owner->tensor;
    if (owner->needs_recording) {
      original.record_stream(detail::current_torch_stream(original.device()));
    }
    if (original.const_data_ptr() == tensor.data() && original.sizes() == shape &&
        original.strides() == strides) {
      return original;
    }
  }
  const c10::TensorOptions options = detail::torch_options(tensor.dtype(), tensor.device());
  if (tensor.numel() == 0) return at::empty(shape, options);
  if (std::ranges::any_of(strides, [](std::int64_t stride) { return stride < 0; })) {
    detail::refuse_for_torch("torch has no negative strides; clone() the tensor first");
  }
  const auto release = [tensor](void* /*data*/) {};
  return at::from_blob(tensor.data(), shape, strides, release, options, options.device());
}

/// The same for each of several tensors.
inline std::vector<Tensor> from_torch(at::TensorList tensors) {
  return detail::convert_each(tensors, [](const at::Tensor& one) { return from_torch(one); });
}
inline std::vector<Tensor> torch_buffers(at::TensorList tensors) {
  return detail::convert_each(tensors, torch_buffer);
}
inline std::vector<at::Tensor> to_torch(const std::vector<Tensor>& tensors) {
  return detail::convert_each(tensors, [](const Tensor& one) { return to_torch(one); });
}

/// The calling thread's current torch stream on the GPU of `tensors`, if one of them is on a GPU.
inline Stream torch_stream(at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_cuda()) {
      return detail::handle_or_wait(detail::current_torch_stream(tensor.device()));
    }
  }
  return {};
}

/// Makes received tensors with torch's allocators, and waits for none of the program's streams. A
/// GPU tensor may be dropped while the stream that is current in this call, or in its `to_torch`,
/// still uses it. For any other stream call its `record_stream`, as usual in torch.
inline Allocator torch_allocator() {
  std::vector<c10::Stream> streams;
  if (c10::impl::hasDeviceGuardImpl(c10::kCUDA)) {
    const c10::DeviceIndex count = c10::impl::getDeviceGuardImpl(c10::kCUDA)->deviceCount();
    for (c10::DeviceIndex index = 0; index < count; ++index) {
      streams.push_back(detail::current_torch_stream({c10::kCUDA, index}));
    }
  }
  return [streams = std::move(streams)](const TensorSpec& spec) {
    const c10::TensorOptions options = detail::torch_options(spec.dtype, spec.device);
    if (spec.device.type == DeviceType::cpu) return torch_buffer(at::empty(spec.shape, options));
    const c10::Stream idle = detail::torch_allocation_stream(options.device());
    const c10::StreamGuard guard(idle);
    const at::Tensor tensor = at::empty(spec.shape, options);
    // With cudaMallocAsync the allocation is itself work in the stream.
    idle.synchronize();
    tensor.record_stream(streams.at(static_cast<std::size_t>(spec.device.index)));
    return detail::share_torch_memory(tensor, spec.dtype, tensor.mutable_data_ptr(), true);
  };
}

namespace detail {

template <class Options>
Options on_torch_stream(Options options, at::TensorList tensors) {
  const auto is_copied = [](const at::Tensor& tensor) {
    return tensor.is_cuda() && is_lazy(tensor);
  };
  if (options.stream.handle == nullptr) {
    options.stream = torch_stream(tensors);
  } else if (std::ranges::any_of(tensors, is_copied) &&
             options.stream.handle != torch_stream(tensors).handle) {
    refuse_for_torch(
        "a conjugated or negated view is copied on torch's current stream, which is not the stream "
        "of the options; call resolve_conj() and resolve_neg() on that stream first");
  }
  return options;
}

inline RecvOptions with_torch_allocator(RecvOptions options) {
  if (!options.allocator) options.allocator = torch_allocator();
  return options;
}

}  // namespace detail

// As the members of World and Peer, for one torch tensor, a braced list or a vector. Unless the
// options say otherwise they use torch's current stream and its allocator. `to_torch` gives the
// tensors of a Message. They throw as `from_torch` and `torch_buffer` do.

inline Work<void> send(const World& world, at::TensorList tensors, int dst,
                       const SendOptions& options = SendOptions()) {
  const std::vector<Tensor> values = from_torch(tensors);
  return world.send(values, dst, detail::on_torch_stream(options, tensors));
}
inline Work<void> send(const Peer& peer, at::TensorList tensors,
                       const SendOptions& options = SendOptions()) {
  const std::vector<Tensor> values = from_torch(tensors);
  return peer.send(values, detail::on_torch_stream(options, tensors));
}

inline Work<Message> recv(const World& world, int src, const RecvOptions& options = RecvOptions()) {
  return world.recv(src, detail::with_torch_allocator(options));
}
inline Work<Message> recv(const Peer& peer, const RecvOptions& options = RecvOptions()) {
  return peer.recv(detail::with_torch_allocator(options));
}

inline Work<Message> recv_into(const World& world, at::TensorList buffers, int src,
                               const RecvOptions& options = RecvOptions()) {
  const std::vector<Tensor> memory = torch_buffers(buffers);
  return world.recv_into(memory, src, detail::on_torch_stream(options, buffers));
}
inline Work<Message> recv_into(const Peer& peer, at::TensorList buffers,
                               const RecvOptions& options = RecvOptions()) {
  const std::vector<Tensor> memory = torch_buffers(buffers);
  return peer.recv_into(memory, detail::on_torch_stream(options, buffers));
}

}  // namespace manyworld
