// World's collectives. Each call puts its arguments in one form and passes on.
#include "worlds/collectives/collectives.hpp"
#include "worlds/membership/world.hpp"

namespace manyworld {
namespace {

using detail::CollectiveKind;
using Impl = std::shared_ptr<detail::WorldImpl>;

std::span<const Tensor> only(const Tensor& tensor) { return {&tensor, 1}; }

template <class F>
Work<void> with_collectives(const Impl& world, F function) {
  if (!world) {
    return detail::failed_work<void>(
        {.code = Errc::invalid_argument, .cause = "this World is empty"});
  }
  const detail::Context& context = world->context();
  if (context.birth.inherited())
    return detail::failed_work<void>(detail::forked_error(context.name()));
  return function(world->collectives());
}

Work<void> start(const Impl& world, const detail::CollectiveRequest& request,
                 const CollectiveOptions& options) {
  return with_collectives(world,
                          [&](detail::Collectives& all) { return all.start(request, options); });
}

}  // namespace

Work<void> World::barrier(const CollectiveOptions& options) const {
  return start(impl_, {CollectiveKind::barrier}, options);
}

Work<void> World::broadcast(const Tensor& tensor, int root,
                            const CollectiveOptions& options) const {
  return start(impl_, {CollectiveKind::broadcast, only(tensor), only(tensor), root}, options);
}

Work<void> World::reduce(const Tensor& tensor, int root, ReduceOp op,
                         const CollectiveOptions& options) const {
  return start(impl_, {CollectiveKind::reduce, only(tensor), only(tensor), root, op}, options);
}

Work<void> World::all_reduce(const Tensor& tensor, ReduceOp op,
                             const CollectiveOptions& options) const {
  return start(impl_, {CollectiveKind::all_reduce, only(tensor), only(tensor), 0, op}, options);
}

Work<void> World::gather(const Tensor& input, const TensorList& outputs, int root,
                         const CollectiveOptions& options) const {
  return start(impl_, {CollectiveKind::gather, only(input), outputs.span(), root}, options);
}

Work<void> World::all_gather(const Tensor& input, const TensorList& outputs,
                             const CollectiveOptions& options) const {
  return start(impl_, {CollectiveKind::all_gather, only(input), outputs.span()}, options);
}

Work<void> World::scatter(const TensorList& inputs, const Tensor& output, int root,
                          const CollectiveOptions& options) const {
  return start(impl_, {CollectiveKind::scatter, inputs.span(), only(output), root}, options);
}

Work<void> World::reduce_scatter(const TensorList& inputs, const Tensor& output, ReduceOp op,
                                 const CollectiveOptions& options) const {
  return start(impl_, {CollectiveKind::reduce_scatter, inputs.span(), only(output), 0, op},
               options);
}

Work<void> World::all_to_all(const TensorList& inputs, const TensorList& outputs,
                             const CollectiveOptions& options) const {
  return start(impl_, {CollectiveKind::all_to_all, inputs.span(), outputs.span()}, options);
}

Work<void> World::regroup(const WaitOptions& options) const {
  return with_collectives(impl_, [&](detail::Collectives& all) { return all.regroup(options); });
}

}  // namespace manyworld
