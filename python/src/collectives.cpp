// Binds a world's collectives.
#include "convert.hpp"
#include "manyworld/world.hpp"
#include "module.hpp"
#include "tensors.hpp"
#include "work.hpp"

namespace manyworld::python {
namespace {

using nb::handle;

ReduceOp op_from(handle value) {
  const std::string name = string_from(value, "op");
  std::string choices;
  for (int each = 0; each <= static_cast<int>(ReduceOp::bit_xor); ++each) {
    const auto op = static_cast<ReduceOp>(each);
    if (to_string(op) == name) return op;
    choices.append(each == 0 ? "" : ", ").append(to_string(op));
  }
  raise(PyExc_ValueError, "op must be one of " + choices + "; not " + quoted(name));
}

/// The arguments of one collective.
class CollectiveCall : public Importer {
 public:
  CollectiveCall(handle timeout, handle stream)
      : Importer(stream), timeout_(timeout_from(timeout)) {}

  /// A list that only the root needs.
  std::vector<Tensor> at_root(bool root, handle list, const char* name, Use use) {
    return root ? many(list, name, use) : std::vector<Tensor>();
  }

  template <class... Parameters, class... Arguments>
  nb::object post(const World& world, Work<void> (World::*collective)(Parameters...) const,
                  const Arguments&... arguments) const {
    const CollectiveOptions options{timeout_, stream()};
    return to_python(
        without_gil([&] { return (world.*collective)(arguments..., options); }, heavy()));
  }

 private:
  std::optional<Duration> timeout_;
};

nb::object broadcast(const World& world, handle tensor, handle root, handle timeout,
                     handle stream) {
  CollectiveCall call(timeout, stream);
  const int source = int_from(root, "root");
  const Use use = source == world.rank() ? Use::read : Use::write;
  return call.post(world, &World::broadcast, call.one(tensor, "tensor", use), source);
}

nb::object reduce(const World& world, handle tensor, handle root, handle op, handle timeout,
                  handle stream) {
  CollectiveCall call(timeout, stream);
  const int target = int_from(root, "root");
  const Use use = target == world.rank() ? Use::write : Use::read;
  return call.post(world, &World::reduce, call.one(tensor, "tensor", use), target, op_from(op));
}

nb::object all_reduce(const World& world, handle tensor, handle op, handle timeout, handle stream) {
  CollectiveCall call(timeout, stream);
  return call.post(world, &World::all_reduce, call.one(tensor, "tensor", Use::write), op_from(op));
}

nb::object gather(const World& world, handle input, handle outputs, handle root, handle timeout,
                  handle stream) {
  CollectiveCall call(timeout, stream);
  const int target = int_from(root, "root");
  return call.post(world, &World::gather, call.one(input, "input", Use::read),
                   call.at_root(target == world.rank(), outputs, "outputs", Use::write), target);
}

nb::object all_gather(const World& world, handle input, handle outputs, handle timeout,
                      handle stream) {
  CollectiveCall call(timeout, stream);
  return call.post(world, &World::all_gather, call.one(input, "input", Use::read),
                   call.many(outputs, "outputs", Use::write));
}

nb::object scatter(const World& world, handle inputs, handle output, handle root, handle timeout,
                   handle stream) {
  CollectiveCall call(timeout, stream);
  const int source = int_from(root, "root");
  return call.post(world, &World::scatter,
                   call.at_root(source == world.rank(), inputs, "inputs", Use::read),
                   call.one(output, "output", Use::write), source);
}

nb::object reduce_scatter(const World& world, handle inputs, handle output, handle op,
                          handle timeout, handle stream) {
  CollectiveCall call(timeout, stream);
  return call.post(world, &World::reduce_scatter, call.many(inputs, "inputs", Use::read),
                   call.one(output, "output", Use::write), op_from(op));
}

nb::object all_to_all(const World& world, handle inputs, handle outputs, handle timeout,
                      handle stream) {
  CollectiveCall call(timeout, stream);
  return call.post(world, &World::all_to_all, call.many(inputs, "inputs", Use::read),
                   call.many(outputs, "outputs", Use::write));
}

nb::object shrink(const World& world, handle timeout, handle min_size, handle exclude) {
  ShrinkOptions options{timeout_from(timeout)};
  if (!min_size.is_none()) options.min_size = int_from(min_size, "min_size");
  if (!nb::isinstance<nb::iterable>(exclude)) wrong_type("exclude", "a list of ranks", exclude);
  for (const handle rank : exclude) options.exclude.push_back(int_from(rank, "each of exclude"));
  return to_python(without_gil([&] { return world.shrink(options); }));
}

nb::list parent_ranks(const World& world) {
  nb::list ranks;
  for (const int rank : world.parent_ranks()) ranks.append(rank);
  return ranks;
}

}  // namespace

void bind_collectives(nb::class_<World>& world) {
  const auto bind = [&](const char* name, auto function, auto... parameters) {
    world.def(name, function, parameters..., nb::kw_only(), or_none("timeout"), or_none("stream"));
  };
  const auto op = [] { return required("op") = "sum"; };
  bind("broadcast", &broadcast, required("tensor"), required("root"));
  bind("reduce", &reduce, required("tensor"), required("root"), op());
  bind("all_reduce", &all_reduce, required("tensor"), op());
  bind("gather", &gather, required("input"), required("outputs"), required("root"));
  bind("all_gather", &all_gather, required("input"), required("outputs"));
  bind("scatter", &scatter, required("inputs"), required("output"), required("root"));
  bind("reduce_scatter", &reduce_scatter, required("inputs"), required("output"), op());
  bind("all_to_all", &all_to_all, required("inputs"), required("outputs"));
  world.def(
      "barrier",
      [](const World& self, handle timeout) {
        return to_python(self.barrier({timeout_from(timeout)}));
      },
      nb::kw_only(), or_none("timeout"));
  world.def(
      "regroup",
      [](const World& self, handle timeout) {
        return to_python(self.regroup({timeout_from(timeout)}));
      },
      nb::kw_only(), or_none("timeout"));
  world.def("shrink", &shrink, nb::kw_only(), or_none("timeout"), or_none("min_size"),
            required("exclude") = nb::tuple());
  world.def_prop_ro("parent_ranks", &parent_ranks);
}

}  // namespace manyworld::python
