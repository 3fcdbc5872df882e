// The functions of Tensor that may involve a GPU.
#include <algorithm>
#include <map>
#include <utility>
#include <vector>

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

namespace {

/// The program never has it, so dropping it needs no fence.
Tensor contiguous_like(const Tensor& model) {
  return detail::tensor_in(model.shape(), model.dtype(), model.device(), [&](std::size_t bytes) {
    return open_gpu(model.device()).allocate(bytes);
  });
}

/// A kernel reaches one GPU, so each side packs or unpacks its own tensor.
void copy_strided_between_gpus(const Tensor& to, const Tensor& from) {
  const Tensor source = from.is_contiguous() ? from : contiguous_like(from);
  const Tensor target = to.is_contiguous() ? to : contiguous_like(to);
  if (!from.is_contiguous()) detail::copy_tensor(source, from);
  detail::copy_tensor(target, source);
  if (!to.is_contiguous()) detail::copy_tensor(to, target);
}

}  // namespace

void detail::copy_tensor(const Tensor& to, const Tensor& from) { copy_each({&to, 1}, {&from, 1}); }

void detail::copy_each(std::span<const Tensor> to, std::span<const Tensor> from) {
  struct Pairs {
    std::vector<Tensor> to;
    std::vector<Tensor> from;
  };
  std::map<std::pair<DeviceType, int>, Pairs> by_gpu;
  for (std::size_t i = 0; i < to.size(); ++i) {
    if (to[i].nbytes() == 0) continue;
    if (on_cpu(to[i]) && on_cpu(from[i])) {
      copy_elements(to[i], from[i]);
    } else if (between_gpus(to[i], from[i]) &&
               !(to[i].is_contiguous() && from[i].is_contiguous())) {
      copy_strided_between_gpus(to[i], from[i]);
    } else {
      const Device device = on_cpu(to[i]) ? from[i].device() : to[i].device();
      Pairs& pairs = by_gpu[{device.type, device.index}];
      pairs.to.push_back(to[i]);
      pairs.from.push_back(from[i]);
    }
  }
  for (const auto& [gpu, pairs] : by_gpu)
    open_gpu({gpu.first, gpu.second}).copy(pairs.to, pairs.from);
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
