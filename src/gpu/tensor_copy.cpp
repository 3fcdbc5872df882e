// The functions of Tensor that may involve a GPU.
#include <algorithm>
#include <optional>

#include "core/block_map.hpp"
#include "core/layout.hpp"
#include "core/loan.hpp"
#include "core/text.hpp"
#include "gpu/gpu.hpp"
#include "manyworld/gpu.hpp"

namespace manyworld {

using detail::on_cpu;
using detail::open_gpu;
using detail::throw_error;

void detail::copy_tensor(const Tensor& to, const Tensor& from) {
  if (on_cpu(to) && on_cpu(from)) return copy_elements(to, from);
  if (to.nbytes() != 0) open_gpu(on_cpu(to) ? from.device() : to.device()).copy(to, from);
}

void detail::copy_each(std::span<const Tensor> to, std::span<const Tensor> from) {
  std::optional<Device> batch_device;
  std::vector<Tensor> batch_to;
  std::vector<Tensor> batch_from;
  for (std::size_t i = 0; i < to.size(); ++i) {
    const Device device = on_cpu(to[i]) ? from[i].device() : to[i].device();
    const bool joins = (to[i].is_blocks() || from[i].is_blocks()) && to[i].nbytes() != 0 &&
                       device.type != DeviceType::cpu && device == batch_device.value_or(device);
    if (!joins) {
      copy_tensor(to[i], from[i]);
      continue;
    }
    batch_device = device;
    batch_to.push_back(to[i]);
    batch_from.push_back(from[i]);
  }
  if (batch_device) open_gpu(*batch_device).copy_blocks(batch_to, batch_from);
}

Result<int> gpu_count() {
  try {
    return detail::count_gpus();
  } catch (const Exception& error) {
    return error.error();
  }
}

Tensor Tensor::empty(const Shape& shape, DType dtype, Device device) {
  if (device.type == DeviceType::cpu) return detail::allocate_tensor(shape, dtype, nullptr);
  const detail::Gpu& gpu = open_gpu(device);
  Tensor tensor = detail::tensor_in(shape, dtype, device, [&](std::size_t bytes) {
    return gpu.lend(gpu.allocate(bytes), bytes, {});
  });
  detail::hand_over(tensor);
  return tensor;
}

Tensor Tensor::to(Device device, Stream stream) const {
  if (!defined()) throw_error(Errc::invalid_argument, "the tensor is undefined");
  Tensor copy = empty(Shape(shape().begin(), shape().end()), dtype(), device);
  copy.copy_from(*this, stream);
  return copy;
}

void Tensor::copy_from(const Tensor& source, Stream stream) const {
  if (!defined() || !source.defined())
    throw_error(Errc::invalid_argument, "the tensor is undefined");
  if (dtype() != source.dtype() || !std::ranges::equal(shape(), source.shape())) {
    throw_error(Errc::invalid_argument, "cannot copy ", to_string(source.spec()), " into ",
                to_string(spec()));
  }
  detail::refuse_repeated_blocks({this, 1});
  const detail::Gpu* owner_of_stream = nullptr;
  for (const Tensor* tensor : {this, &source}) {
    if (on_cpu(*tensor) || nbytes() == 0) continue;
    owner_of_stream = &open_gpu(tensor->device());
    owner_of_stream->check_pointer(tensor->data());
  }
  if (const auto pending = owner_of_stream != nullptr ? owner_of_stream->mark(stream) : nullptr) {
    pending->wait();
  }
  detail::copy_tensor(*this, source);
}

}  // namespace manyworld
