// Runs a call as Gloo's collectives.
#include "channel/gloo/gloo_calls.hpp"

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/alltoallv.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/gather.h>
#include <gloo/reduce.h>
#include <gloo/scatter.h>

#include <array>
#include <stdexcept>

namespace manyworld::detail {
namespace {

/// Gloo's `reduce` writes to an output on every rank. It goes in slices, so that all but the root
/// can use a scratch buffer of at most this size. Every element size divides it.
constexpr std::size_t reduce_slice_bytes = std::size_t{8} << 20U;

/// Calls `use` with a value of a type of that size, which is all that Gloo takes from a type.
template <class F>
void with_element(std::size_t bytes, F use) {
  if (bytes == 1) return use(std::array<std::byte, 1>{});
  if (bytes == 2) return use(std::array<std::byte, 2>{});
  if (bytes == 4) return use(std::array<std::byte, 4>{});
  if (bytes == 8) return use(std::array<std::byte, 8>{});
  if (bytes == 16) return use(std::array<std::byte, 16>{});
  throw std::logic_error("Gloo cannot reduce elements of this size");
}

std::vector<std::int64_t> sizes_of(const std::vector<Bytes>& pieces) {
  std::vector<std::int64_t> sizes;
  sizes.reserve(pieces.size());
  for (const Bytes piece : pieces) sizes.push_back(static_cast<std::int64_t>(piece.size()));
  return sizes;
}

class GlooCall {
 public:
  GlooCall(const std::shared_ptr<Mesh>& mesh, const GroupCall& call) : mesh_(mesh), call_(call) {}

  void run() const {
    switch (call_.kind) {
      case CollectiveKind::barrier:
        return barrier();
      case CollectiveKind::broadcast:
        return broadcast();
      case CollectiveKind::reduce:
        return reduce(call_.inputs[0], call_.root);
      case CollectiveKind::all_reduce:
        return all_reduce();
      case CollectiveKind::gather:
        return gather();
      case CollectiveKind::all_gather:
        return all_gather();
      case CollectiveKind::scatter:
        return scatter();
      case CollectiveKind::reduce_scatter:
        return reduce_scatter();
      case CollectiveKind::all_to_all:
        return all_to_all();
    }
  }

 private:
  [[nodiscard]] bool is_root() const { return mesh_->rank == call_.root; }

  [[nodiscard]] std::unique_ptr<Mesh::Buffer> buffer(Bytes memory) const {
    return mesh_->createUnboundBuffer(memory.data(), memory.size());
  }

  /// An average is summed on the way, and divided by `finish`.
  [[nodiscard]] gloo::ReduceOptions::Func combiner() const {
    return [combine = call_.reducer.combine](void* out, const void* a, const void* b,
                                             std::size_t count) {
      const std::array inputs{static_cast<const std::byte*>(a), static_cast<const std::byte*>(b)};
      combine(static_cast<std::byte*>(out), inputs, count, 1);
    };
  }

  void finish(Bytes result) const {
    if (call_.op != ReduceOp::average) return;
    const std::array<const std::byte*, 1> inputs{result.data()};
    call_.reducer.combine(result.data(), inputs, result.size() / call_.reducer.element_bytes,
                          mesh_->size);
  }

  void barrier() const {
    gloo::BarrierOptions options(mesh_);
    gloo::barrier(options);
  }

  void broadcast() const {
    gloo::BroadcastOptions options(mesh_);
    options.setRoot(call_.root);
    // With no input the root sends its output, and does not write to it.
    options.setOutput<std::byte>(buffer(is_root() ? call_.inputs[0] : call_.outputs[0]));
    gloo::broadcast(options);
  }

  void reduce(Bytes input, int root) const {
    const bool keeps = mesh_->rank == root;
    if (!keeps) scratch_.resize(std::min(input.size(), reduce_slice_bytes));
    for (std::size_t offset = 0; offset < input.size(); offset += reduce_slice_bytes) {
      const std::size_t bytes = std::min(input.size() - offset, reduce_slice_bytes);
      const Bytes output =
          keeps ? call_.outputs[0].subspan(offset, bytes) : Bytes(scratch_).first(bytes);
      gloo::ReduceOptions options(mesh_);
      options.setRoot(root);
      options.setReduceFunction(combiner());
      with_element(call_.reducer.element_bytes, [&]<class Element>(Element /*element*/) {
        options.setInput<Element>(buffer(input.subspan(offset, bytes)));
        options.setOutput<Element>(buffer(output));
      });
      gloo::reduce(options);
      if (keeps) finish(output);
    }
  }

  void all_reduce() const {
    gloo::AllreduceOptions options(mesh_);
    options.setReduceFunction(combiner());
    with_element(call_.reducer.element_bytes, [&]<class Element>(Element /*element*/) {
      options.setOutput<Element>(buffer(call_.outputs[0]));
    });
    gloo::allreduce(options);
    finish(call_.outputs[0]);
  }

  void gather() const {
    gloo::GatherOptions options(mesh_);
    options.setRoot(call_.root);
    options.setInput<std::byte>(buffer(call_.inputs[0]));
    if (is_root()) options.setOutput<std::byte>(mesh_->join(call_.outputs));
    gloo::gather(options);
  }

  void all_gather() const {
    if (call_.inputs[0].empty()) return;  // Gloo would divide by the size.
    gloo::AllgatherOptions options(mesh_);
    options.setInput<std::byte>(buffer(call_.inputs[0]));
    options.setOutput<std::byte>(mesh_->join(call_.outputs));
    gloo::allgather(options);
  }

  void scatter() const {
    gloo::ScatterOptions options(mesh_);
    options.setRoot(call_.root);
    std::vector<std::unique_ptr<Mesh::Buffer>> inputs;
    inputs.reserve(call_.inputs.size());
    for (const Bytes input : call_.inputs) inputs.push_back(buffer(input));
    options.setInputs<std::byte>(std::move(inputs));
    options.setOutput<std::byte>(buffer(call_.outputs[0]));
    gloo::scatter(options);
  }

  /// Gloo has it only as a legacy class, whose buffers cannot be interrupted.
  void reduce_scatter() const {
    int root = 0;
    for (const Bytes input : call_.inputs) reduce(input, root++);
  }

  void all_to_all() const {
    gloo::AlltoallvOptions options(mesh_);
    options.setInput<std::byte>(mesh_->join(call_.inputs), sizes_of(call_.inputs));
    options.setOutput<std::byte>(mesh_->join(call_.outputs), sizes_of(call_.outputs));
    gloo::alltoallv(options);
  }

  const std::shared_ptr<Mesh>& mesh_;
  const GroupCall& call_;
  mutable std::vector<std::byte> scratch_;
};

}  // namespace

void run_on_gloo(const std::shared_ptr<Mesh>& mesh, const GroupCall& call) {
  GlooCall(mesh, call).run();
}

}  // namespace manyworld::detail
