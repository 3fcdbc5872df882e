// Launches a call as NCCL's collectives.
//
// ncclAllGather and ncclReduceScatter need a list's tensors to lie end to end, on every rank.
// Otherwise these two are a group of broadcasts or reductions, which needs no copy. Gather, scatter
// and all-to-all came only with NCCL 2.28.
#include "channel/nccl/nccl_calls.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "channel/gpu_channels.hpp"

namespace manyworld::detail {
namespace {

struct Arithmetic {
  ncclDataType_t type = ncclUint8;
  std::size_t element_bytes = 1;
  ncclRedOp_t op = ncclSum;
};

constexpr std::array types{
    std::pair{int8, ncclInt8},       std::pair{uint8, ncclUint8},
    std::pair{int32, ncclInt32},     std::pair{uint32, ncclUint32},
    std::pair{int64, ncclInt64},     std::pair{uint64, ncclUint64},
    std::pair{float16, ncclFloat16}, std::pair{bfloat16, ncclBfloat16},
    std::pair{float32, ncclFloat32}, std::pair{float64, ncclFloat64},
};

constexpr std::array operators{
    std::pair{ReduceOp::sum, ncclSum},     std::pair{ReduceOp::product, ncclProd},
    std::pair{ReduceOp::min, ncclMin},     std::pair{ReduceOp::max, ncclMax},
    std::pair{ReduceOp::average, ncclAvg},
};

/// Unset if NCCL lacks it.
std::optional<Arithmetic> arithmetic_of(DType dtype, ReduceOp op) {
  using enum ReduceOp;
  if (dtype == boolean) {
    dtype = uint8;
    if (op == sum || op == bit_or) op = max;
    if (op == product || op == bit_and) op = min;
  } else if ((dtype == complex64 || dtype == complex128) && (op == sum || op == average)) {
    dtype = dtype == complex64 ? float32 : float64;
  }
  const auto* type = std::ranges::find(types, dtype, &decltype(types)::value_type::first);
  const auto* found = std::ranges::find(operators, op, &decltype(operators)::value_type::first);
  if (type == types.end() || found == operators.end()) return {};
  return Arithmetic{type->second, dtype.bits / 8U, found->second};
}

/// Empty pieces are skipped. Their sender and their receiver both know the size, so both skip them.
class NcclCall {
 public:
  NcclCall(NcclBatch& batch, const GroupCall& call, int rank)
      : batch_(batch),
        call_(call),
        rank_(rank),
        arithmetic_(arithmetic_of(call.dtype, call.op).value_or(Arithmetic{})) {}

  void add_end_to_end() {
    const Bytes input = call_.inputs[0];
    const Bytes output = call_.outputs[0];
    if (call_.kind == CollectiveKind::all_gather) {
      batch_.add(nccl_.all_gather, input.data(), output.data(), input.size(), ncclUint8);
    } else {
      batch_.add(nccl_.reduce_scatter, input.data(), output.data(),
                 output.size() / arithmetic_.element_bytes, arithmetic_.type, arithmetic_.op);
    }
  }

  void add() {
    const std::vector<Bytes>& inputs = call_.inputs;
    const std::vector<Bytes>& outputs = call_.outputs;
    const bool is_root = rank_ == call_.root;
    switch (call_.kind) {
      case CollectiveKind::barrier:
        return;
      case CollectiveKind::broadcast:
        return broadcast(is_root ? inputs[0] : outputs[0], call_.root);
      case CollectiveKind::reduce:
        return reduce(inputs[0], call_.root);
      case CollectiveKind::all_reduce:
        return all_reduce(outputs[0]);
      case CollectiveKind::gather:
        send(inputs[0], call_.root);
        return for_each(outputs, &NcclCall::receive);
      case CollectiveKind::all_gather:
        return for_each(outputs, &NcclCall::broadcast);
      case CollectiveKind::scatter:
        receive(outputs[0], call_.root);
        return for_each(inputs, &NcclCall::send);
      case CollectiveKind::reduce_scatter:
        return for_each(inputs, &NcclCall::reduce);
      case CollectiveKind::all_to_all:
        for_each(inputs, &NcclCall::send);
        return for_each(outputs, &NcclCall::receive);
    }
  }

 private:
  void for_each(const std::vector<Bytes>& pieces, void (NcclCall::*step)(Bytes, int)) {
    int rank = 0;
    for (const Bytes piece : pieces) (this->*step)(piece, rank++);
  }

  void send(Bytes memory, int peer) {
    if (!memory.empty()) batch_.add(nccl_.send, memory.data(), memory.size(), ncclUint8, peer);
  }

  void receive(Bytes memory, int peer) {
    if (!memory.empty()) batch_.add(nccl_.recv, memory.data(), memory.size(), ncclUint8, peer);
  }

  /// A root whose input is `output` does not write to it.
  void broadcast(Bytes output, int root) {
    if (output.empty()) return;
    const Bytes input = rank_ == root ? call_.inputs[0] : output;
    batch_.add(nccl_.broadcast, input.data(), output.data(), output.size(), ncclUint8, root);
  }

  /// NCCL uses only the root's output.
  void reduce(Bytes input, int root) {
    if (input.empty()) return;
    const Bytes output = rank_ == root ? call_.outputs[0] : input;
    batch_.add(nccl_.reduce, input.data(), output.data(), input.size() / arithmetic_.element_bytes,
               arithmetic_.type, arithmetic_.op, root);
  }

  void all_reduce(Bytes memory) {
    if (memory.empty()) return;
    batch_.add(nccl_.all_reduce, memory.data(), memory.data(),
               memory.size() / arithmetic_.element_bytes, arithmetic_.type, arithmetic_.op);
  }

  const Nccl& nccl_ = Nccl::get();
  NcclBatch& batch_;
  const GroupCall& call_;
  const int rank_;
  const Arithmetic arithmetic_;
};

}  // namespace

bool nccl_has(const GroupCall& call) {
  using enum CollectiveKind;
  if (call.kind != reduce && call.kind != all_reduce && call.kind != reduce_scatter) {
    return call.kind != barrier;
  }
  return arithmetic_of(call.dtype, call.op).has_value();
}

bool lies_end_to_end(const GroupCall& call) {
  const bool gathers = call.kind == CollectiveKind::all_gather;
  if (!gathers && call.kind != CollectiveKind::reduce_scatter) return false;
  const std::vector<Bytes>& pieces = gathers ? call.outputs : call.inputs;
  const auto leaves_gap = [](Bytes piece, Bytes next) {
    return piece.data() + piece.size() != next.data();
  };
  return !pieces[0].empty() && std::ranges::adjacent_find(pieces, leaves_gap) == pieces.end();
}

NcclCallKey nccl_key_of(const GroupCall& call, bool end_to_end) {
  const auto number = [](auto value) { return static_cast<std::size_t>(value); };
  NcclCallKey key{number(call.kind), number(call.dtype.code), number(call.dtype.bits),
                  number(call.op),   number(call.root),       number(end_to_end)};
  // Sends and receives connect by peer, whatever their sizes.
  const bool by_peer = call.kind == CollectiveKind::gather ||
                       call.kind == CollectiveKind::scatter ||
                       call.kind == CollectiveKind::all_to_all;
  for (const std::vector<Bytes>* pieces : {&call.inputs, &call.outputs}) {
    for (const Bytes piece : *pieces) key.push_back(by_peer ? number(piece.empty()) : piece.size());
  }
  return key;
}

void launch_on_nccl(NcclComm& comm, const GroupCall& call, int rank, bool end_to_end,
                    CUstream stream) {
  comm.launch(stream, [&](NcclBatch& batch) {
    NcclCall calls(batch, call, rank);
    end_to_end ? calls.add_end_to_end() : calls.add();
  });
}

}  // namespace manyworld::detail
