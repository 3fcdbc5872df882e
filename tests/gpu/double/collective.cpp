// Implements the collectives as transfers to and from the root.
#include "collective.hpp"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <cstring>

namespace gpu_double {
namespace {

using Pieces = std::vector<std::vector<std::byte>>;

template <class T>
T apply(ncclRedOp_t op, T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (op == ncclMin || op == ncclMax) return op == ncclMin ? std::min(a, b) : std::max(a, b);
    const auto wide = [](T value) { return static_cast<std::uint64_t>(value); };
    return static_cast<T>(op == ncclProd ? wide(a) * wide(b) : wide(a) + wide(b));
  } else {
    // As in NCCL, a minimum or maximum ignores a NaN if the other value is a number.
    if (op == ncclMin || op == ncclMax) return op == ncclMin ? std::fmin(a, b) : std::fmax(a, b);
    return op == ncclProd ? a * b : a + b;
  }
}

/// As in NCCL, every step rounds to `Stored`, and an average of floats scales each input first.
template <class Stored, class Value = Stored>
void fold(ncclRedOp_t op, const Pieces& pieces, std::byte* out) {
  constexpr bool scales = std::is_floating_point_v<Value>;
  const auto rounded = [](Value value) { return static_cast<Value>(static_cast<Stored>(value)); };
  const auto ranks = static_cast<Value>(pieces.size());
  const Value scale = scales && op == ncclAvg ? rounded(Value{1} / ranks) : Value{1};
  for (std::size_t offset = 0; offset < pieces[0].size(); offset += sizeof(Stored)) {
    Value result{};
    for (const auto& piece : pieces) {
      Stored stored{};
      std::memcpy(static_cast<void*>(&stored), piece.data() + offset, sizeof stored);
      const Value value = rounded(static_cast<Value>(static_cast<Value>(stored) * scale));
      result = &piece == pieces.data() ? value : rounded(apply(op, result, value));
    }
    if (!scales && op == ncclAvg) result /= ranks;
    const auto stored = static_cast<Stored>(result);
    std::memcpy(out + offset, &stored, sizeof stored);
  }
}

void fold(ncclDataType_t type, ncclRedOp_t op, const Pieces& pieces, std::byte* out) {
  if (type == ncclInt8) fold<std::int8_t>(op, pieces, out);
  if (type == ncclUint8) fold<std::uint8_t>(op, pieces, out);
  if (type == ncclInt32) fold<std::int32_t>(op, pieces, out);
  if (type == ncclUint32) fold<std::uint32_t>(op, pieces, out);
  if (type == ncclInt64) fold<std::int64_t>(op, pieces, out);
  if (type == ncclUint64) fold<std::uint64_t>(op, pieces, out);
  if (type == ncclFloat16) fold<__half, float>(op, pieces, out);
  if (type == ncclBfloat16) fold<__nv_bfloat16, float>(op, pieces, out);
  if (type == ncclFloat32) fold<float>(op, pieces, out);
  if (type == ncclFloat64) fold<double>(op, pieces, out);
}

void broadcast(const Fabric& fabric, const Collective& call, const Region& source) {
  if (fabric.rank() != call.root) {
    return run_kernel(fabric, {{false, call.root, call.output, call.size}});
  }
  std::vector<Transfer> sends;
  for (int peer = 0; peer < fabric.size(); ++peer) {
    if (peer != call.root) sends.push_back({true, peer, source, call.size});
  }
  run_kernel(fabric, sends);
  if (source.data() != call.output.data())
    std::memcpy(call.output.data(), source.data(), call.size);
}

void reduce(const Fabric& fabric, const Collective& call) {
  if (fabric.rank() != call.root) {
    return run_kernel(fabric, {{true, call.root, call.input, call.size}});
  }
  Pieces pieces(static_cast<std::size_t>(fabric.size()), std::vector<std::byte>(call.size));
  std::vector<Transfer> transfers{{true, call.root, call.input, call.size}};
  int peer = 0;
  for (auto& piece : pieces)
    transfers.push_back({false, peer++, {nullptr, piece.data()}, call.size});
  run_kernel(fabric, transfers);
  fold(call.type, call.op, pieces, call.output.data());
}

}  // namespace

void run_collective(const Fabric& fabric, const Collective& collective) {
  if (collective.size == 0) return;
  if (collective.kind == Collective::Kind::broadcast) {
    return broadcast(fabric, collective, collective.input);
  }
  reduce(fabric, collective);
  if (collective.kind == Collective::Kind::all_reduce) {
    broadcast(fabric, collective, collective.output);
  }
}

}  // namespace gpu_double
