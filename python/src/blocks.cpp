// Binds `blocks` and its result.
#include "blocks.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "convert.hpp"
#include "manyworld/blocks.hpp"
#include "module.hpp"
#include "tensors.hpp"

namespace manyworld::python {
namespace {

using Index = std::vector<std::int64_t>;

[[noreturn]] void refuse_index(std::string cause) {
  throw Exception({.code = Errc::invalid_argument, .cause = std::move(cause)});
}

[[noreturn]] void refuse_huge_block() {
  refuse_index("a block is out of range: its number does not fit in 63 bits");
}

/// It ends at the first number that is not from 0 to `most`, since a range can be of any length.
Index index_from_sequence(nb::handle sequence, std::int64_t most) {
  Index index;
  for (const nb::handle item : sequence) {
    if (PyBool_Check(item.ptr()) || PyIndex_Check(item.ptr()) == 0) {
      wrong_type("index[" + std::to_string(index.size()) + "]", "an int", item);
    }
    int overflow = 0;
    const std::int64_t number = PyLong_AsLongLongAndOverflow(item.ptr(), &overflow);
    if (overflow != 0) refuse_huge_block();
    if (number == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
    index.push_back(number);
    if (number < 0 || number > most) break;
  }
  return index;
}

/// False if the tensor, which is contiguous and on the CPU, does not hold T.
template <class T>
bool read_numbers(const Tensor& tensor, Index& index) {
  if (tensor.dtype() != dtype_of<T>()) return false;
  index.reserve(static_cast<std::size_t>(tensor.numel()));
  for (const T number : tensor.values<T>()) {
    if (!std::in_range<std::int64_t>(number)) refuse_huge_block();
    index.push_back(static_cast<std::int64_t>(number));
  }
  return true;
}

Index index_from_tensor(nb::handle object) {
  Importer importer;
  const Tensor given = importer.one(object, "index", Use::read);
  if (given.shape().size() != 1) {
    refuse_index("index must have one dimension, but is " + to_string(given.spec()));
  }
  Index index;
  // An empty array is made of floats unless its maker says otherwise.
  if (given.numel() == 0) return index;
  const Tensor packed = without_gil([&] { return given.to({}, importer.stream()); },
                                    given.device().type != DeviceType::cpu);
  const auto read_any_of = [&]<class... Types>(Types... /*examples*/) {
    return (read_numbers<Types>(packed, index) || ...);
  };
  if (!read_any_of(std::int64_t{}, std::int32_t{}, std::int16_t{}, std::int8_t{}, std::uint64_t{},
                   std::uint32_t{}, std::uint16_t{}, std::uint8_t{})) {
    raise(PyExc_TypeError, "index must hold integers, not " + to_string(given.dtype()));
  }
  return index;
}

Index block_index_from(nb::handle index, const std::vector<Tensor>& pools) {
  if (PyList_Check(index.ptr()) || PyTuple_Check(index.ptr()) || PyRange_Check(index.ptr())) {
    const bool shaped = !pools.empty() && !pools.front().shape().empty();
    return index_from_sequence(index, shaped ? std::ranges::max(pools.front().shape()) : 0);
  }
  if (!nb::hasattr(index, "__dlpack__")) {
    wrong_type("index", "a list, a range, an array or a tensor of integers", index);
  }
  return index_from_tensor(index);
}

Blocks make_blocks(nb::handle pool, nb::handle index, nb::handle dim) {
  Importer importer;
  const std::vector<Tensor> pools = importer.many(pool, "pool", Use::share);
  return {blocks(pools, block_index_from(index, pools), int_from(dim, "dim")),
          importer.saw_read_only()};
}

std::size_t bytes_of(const Blocks& self) {
  std::size_t bytes = 0;
  for (const Tensor& tensor : self.tensors) bytes += tensor.nbytes();
  return bytes;
}

nb::str blocks_repr(const Blocks& self) {
  const std::size_t pools = self.tensors.size();
  if (pools == 1) return to_python("<manyworld.Blocks " + to_string(self.tensors[0].spec()) + ">");
  return to_python("<manyworld.Blocks of " + std::to_string(pools) + " pools" +
                   (pools == 0 ? "" : ", the first " + to_string(self.tensors[0].spec())) + ">");
}

}  // namespace

void bind_blocks(nb::module_& module) {
  nb::class_<Blocks>(module, "Blocks")
      .def_prop_ro("nbytes", &bytes_of)
      .def("__repr__", &blocks_repr);
  module.def("blocks", &make_blocks, required("pool"), required("index"), required("dim") = 0);
}

}  // namespace manyworld::python
