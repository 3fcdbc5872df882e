// Packs a transfer's pieces of GPU memory one after another, and unpacks them.
#include "channel/gpu_pieces.hpp"

#include <vector>

namespace manyworld::detail {
namespace {

/// Each piece as a tensor where it lies, and as one at its place in the packed memory.
struct PieceTensors {
  PieceTensors(const Gpu& gpu, std::span<const Bytes> pieces, std::byte* next) {
    scattered.reserve(pieces.size());
    packed.reserve(pieces.size());
    for (const Bytes piece : pieces) {
      const Shape shape{static_cast<std::int64_t>(piece.size())};
      scattered.push_back(Tensor::borrow(piece.data(), shape, uint8, {}, gpu.device()));
      packed.push_back(Tensor::borrow(next, shape, uint8, {}, gpu.device()));
      next += piece.size();
    }
  }

  std::vector<Tensor> scattered;
  std::vector<Tensor> packed;
};

}  // namespace

void pack_pieces(const Gpu& gpu, std::span<const Bytes> pieces, std::byte* packed) {
  const PieceTensors tensors(gpu, pieces, packed);
  copy_each(tensors.packed, tensors.scattered);
}

void unpack_pieces(const Gpu& gpu, std::span<const Bytes> pieces, std::byte* packed) {
  const PieceTensors tensors(gpu, pieces, packed);
  copy_each(tensors.scattered, tensors.packed);
}

}  // namespace manyworld::detail
