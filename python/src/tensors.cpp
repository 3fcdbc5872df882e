// Tensors between Python and C++, through DLPack and without a copy.
#include "tensors.hpp"

#include <algorithm>
#include <string>

#include "blocks.hpp"
#include "convert.hpp"
#include "dlpack.hpp"
#include "module.hpp"

namespace manyworld::detail {

/// What `Tensor::adopt` was given, or the library's own hold on the memory.
MANYWORLD_API const std::shared_ptr<void>& owner_of(const Tensor& tensor) noexcept;

}  // namespace manyworld::detail

namespace manyworld::python {
namespace {

constexpr std::size_t heavy_bytes = std::size_t{16} << 10U;

/// Set by _tensors.py when it first sees a torch tensor, and never released.
struct Torch {
  nb::handle tensor_type;
  nb::handle to_dlpack;
  nb::handle is_neg;
  nb::handle detach;
};
Torch torch;

/// A plain real torch tensor on the CPU, without running Python code; anything else is undefined.
Tensor import_quickly(nb::handle object) {
  if (!object.type().is(torch.tensor_type)) return {};
  const auto apply = [](nb::handle function, nb::handle tensor) {
    nb::object result =
        nb::steal(PyObject_CallFunctionObjArgs(function.ptr(), tensor.ptr(), nullptr));
    if (!result.is_valid()) PyErr_Clear();
    return result;
  };
  if (apply(torch.is_neg, object).ptr() != Py_False) return {};
  // A capsule holds the tensor and not its memory, which assigning to `.data` would free.
  const nb::object twin = apply(torch.detach, object);
  if (!twin.is_valid()) return {};
  const nb::object capsule = apply(torch.to_dlpack, twin);
  if (!capsule.is_valid()) return {};
  Tensor tensor = unpack(capsule).tensor;
  const bool plain =
      tensor.device().type == DeviceType::cpu && tensor.dtype().code != DTypeCode::complex;
  return plain ? std::move(tensor) : Tensor();
}

bool is_mapping(nb::handle object) {
  if (PyDict_Check(object.ptr())) return true;
  return !object.type().is(torch.tensor_type) && !PyList_Check(object.ptr()) &&
         nb::isinstance(object, nb::module_::import_("collections.abc").attr("Mapping"));
}

bool is_several(nb::handle objects) {
  return PyList_Check(objects.ptr()) || PyTuple_Check(objects.ptr()) ||
         (!objects.type().is(torch.tensor_type) && !nb::isinstance<Blocks>(objects) &&
          !nb::hasattr(objects, "__dlpack__") &&
          call(from_package("_tensors", "is_list"), objects).ptr() == Py_True);
}

std::string label_of(const char* name, int index) {
  return index < 0 ? std::string(name) : name + ('[' + std::to_string(index) + ']');
}

/// No other library can describe scattered blocks.
void refuse_blocks(const Tensor& tensor, PyObject* error_type) {
  if (!tensor.is_blocks()) return;
  raise(error_type, "the tensor is scattered blocks of a pool; read them in that pool");
}

Stream stream_from(nb::handle value) {
  const std::uint64_t handle = unsigned_from(nb::getattr(value, "cuda_stream", value), "stream");
  return {reinterpret_cast<void*>(handle)};  // NOLINT(performance-no-int-to-ptr)
}

nb::object to_tuple(std::span<const std::int64_t> numbers, std::int64_t factor = 1) {
  nb::list list;
  for (const std::int64_t number : numbers) list.append(number * factor);
  return nb::tuple(list);
}

/// NumPy's name of the dtype, such as "=f4".
std::string numpy_type(DType dtype) {
  constexpr std::string_view kinds = "iuf??cb";  // In the order of DTypeCode.
  const auto code = static_cast<std::size_t>(dtype.code);
  const bool whole = dtype.lanes == 1 && dtype.bits % 8 == 0;
  if (!whole || code >= kinds.size() || kinds[code] == '?' ||
      (dtype.code == DTypeCode::complex && dtype.bits < 64)) {
    raise(PyExc_TypeError, "NumPy has no " + to_string(dtype) + "; use .torch()");
  }
  return std::string{'=', kinds[code]} + std::to_string(dtype.bits / 8);
}

nb::dict array_interface(const Tensor& tensor) {
  refuse_blocks(tensor, PyExc_TypeError);
  if (tensor.device().type != DeviceType::cpu) {
    raise(PyExc_TypeError, "the tensor is on " + to_string(tensor.device()) + "; use .torch()");
  }
  // NumPy does not take a null pointer, even for no elements.
  const void* data = tensor.data() != nullptr ? tensor.data() : &tensor;
  nb::dict interface;
  interface["version"] = 3;
  interface["typestr"] = to_python(numpy_type(tensor.dtype()));
  interface["shape"] = to_tuple(tensor.shape());
  interface["strides"] = to_tuple(tensor.strides(), tensor.dtype().bits / 8);
  interface["data"] = nb::make_tuple(reinterpret_cast<std::uintptr_t>(data), false);
  return interface;
}

/// The owner of a CUDA tensor that an allocator has made with torch. It is a deleter so that
/// `hand_out` can recognise it.
struct AllocatedByTorch {
  Tensor memory;
  SharedObject original;

  void operator()(const void* /*data*/) const noexcept {}
};

Tensor with_original(const Tensor& memory, nb::handle original) {
  return Tensor::adopt(
      memory.data(),
      std::shared_ptr<void>(memory.data(), AllocatedByTorch{memory, share(original)}),
      memory.spec().shape, memory.dtype(),
      Strides(memory.strides().begin(), memory.strides().end()), memory.device());
}

/// Tells torch that its current stream uses the tensor, if its memory is from torch's allocator.
/// Returns an alias of the original if the tensor is all of that, and otherwise nothing.
nb::object hand_out(const Tensor& tensor) {
  const auto* owner = std::get_deleter<AllocatedByTorch>(detail::owner_of(tensor));
  if (owner == nullptr) return {};
  nb::object alias = call(from_package("_tensors", "hand_out"), nb::handle(owner->original.get()));
  const bool whole = tensor.is_contiguous() && tensor.spec() == owner->memory.spec();
  return whole ? std::move(alias) : nb::object();
}

nb::object to_torch(const Tensor& tensor) {
  refuse_blocks(tensor, PyExc_TypeError);
  if (nb::object alias = hand_out(tensor); alias.is_valid()) return alias;
  if (std::ranges::any_of(tensor.strides(), [](std::int64_t stride) { return stride < 0; })) {
    raise(PyExc_ValueError, "torch has no negative strides; use .numpy()");
  }
  return call(from_package("_tensors", "to_torch"), pack(tensor, false));
}

nb::tuple dlpack_device(const Tensor& tensor) {
  return nb::make_tuple(static_cast<int>(tensor.device().type), tensor.device().index);
}

/// The stream is ignored, since a received tensor can be used on any.
nb::object to_dlpack(const Tensor& tensor, nb::handle /*stream*/, nb::handle max_version,
                     nb::handle device, nb::handle copy) {
  if (!device.is_none() && !dlpack_device(tensor).equal(device)) {
    raise(PyExc_BufferError, "the tensor is on " + to_string(tensor.device()));
  }
  const bool versioned = !max_version.is_none() && int_from(max_version[0], "max_version") >= 1;
  if (copy.ptr() == Py_True) return pack(without_gil([&] { return tensor.clone(); }), versioned);
  refuse_blocks(tensor, PyExc_BufferError);
  hand_out(tensor);
  return pack(tensor, versioned);
}

}  // namespace

Importer::Importer(nb::handle stream) {
  if (!stream.is_none()) stream_ = stream_from(stream);
}

Tensor Importer::one(nb::handle object, const char* name, Use use) {
  return import(object, name, -1, use);
}

std::vector<Tensor> Importer::many(nb::handle objects, const char* name, Use use) {
  std::vector<Tensor> tensors;
  if (!is_several(objects)) {
    tensors.push_back(one(objects, name, use));
    return tensors;
  }
  for (const nb::handle object : nb::tuple(objects)) {
    tensors.push_back(import(object, name, static_cast<int>(tensors.size()), use));
  }
  return tensors;
}

std::vector<Tensor> Importer::payload(nb::handle objects, const char* name, Use use) {
  std::vector<Tensor> tensors;
  if (!is_several(objects)) {
    add_to_payload(tensors, objects, name, -1, use);
    return tensors;
  }
  int index = 0;
  for (const nb::handle object : nb::tuple(objects)) {
    add_to_payload(tensors, object, name, index++, use);
  }
  return tensors;
}

void Importer::add_to_payload(std::vector<Tensor>& tensors, nb::handle object, const char* name,
                              int index, Use use) {
  if (object.type().is(torch.tensor_type) || !nb::isinstance<Blocks>(object)) {
    return tensors.push_back(import(object, name, index, use));
  }
  const auto& blocks = nb::cast<const Blocks&>(object);
  if (blocks.read_only && use == Use::write) {
    raise(PyExc_ValueError, label_of(name, index) + " is read-only, but would be written to");
  }
  for (const Tensor& tensor : blocks.tensors) note(tensors.emplace_back(tensor));
}

Message Importer::named(nb::handle objects, const char* name) {
  if (!is_mapping(objects)) return {.tensors = many(objects, name, Use::read)};
  Message message;
  const nb::object items = nb::steal(PyMapping_Items(objects.ptr()));
  if (!items.is_valid()) throw nb::python_error();
  for (const nb::handle item : items) {
    const nb::object key = item[0];
    if (!PyUnicode_Check(key.ptr())) wrong_type(std::string("a name in ") + name, "a str", key);
    message.names.push_back(string_from(key, name));
    const std::string label = name + ("['" + message.names.back() + "']");
    message.tensors.push_back(one(item[1], label.c_str(), Use::read));
  }
  return message;
}

void Importer::note(const Tensor& tensor) {
  if (tensor.device().type == DeviceType::cuda && !stream_) {
    stream_ = stream_from(call(from_package("_tensors", "current_stream"), tensor.device().index));
  }
  heavy_ = heavy_ || tensor.nbytes() > heavy_bytes || tensor.device().type != DeviceType::cpu;
}

Tensor Importer::import(nb::handle object, const char* name, int index, Use use) {
  const auto label = [&] { return label_of(name, index); };
  Tensor tensor;
  try {
    tensor = import_quickly(object);
    if (!tensor.defined() && nb::isinstance<Tensor>(object)) {
      tensor = nb::cast<const Tensor&>(object);
    } else if (!tensor.defined()) {
      const nb::object given =
          stream_ ? nb::cast(reinterpret_cast<std::uintptr_t>(stream_->handle)) : nb::none();
      const nb::object exported =
          call(from_package("_tensors", "export"), object, to_python(label()), use == Use::write,
               given, use == Use::share);
      Unpacked unpacked = unpack(exported[0]);
      if (unpacked.read_only && use == Use::write) {
        raise(PyExc_ValueError, label() + " is read-only, but would be written to");
      }
      saw_read_only_ = saw_read_only_ || unpacked.read_only;
      if (const nb::object stream = exported[1]; !stream.is_none()) stream_ = stream_from(stream);
      tensor = std::move(unpacked.tensor);
    }
  } catch (const Exception& refusal) {
    raise(PyExc_ValueError, label() + " cannot be used: " + refusal.error().cause);
  }
  note(tensor);
  return tensor;
}

Allocator allocator_from(nb::handle callable, const char* name) {
  if (callable.is_none()) return {};
  if (PyCallable_Check(callable.ptr()) == 0) wrong_type(name, "callable", callable);
  const nb::object current = call(from_package("_tensors", "current_streams"));
  return [allocator = share(callable), streams = share(current)](const TensorSpec& spec) {
    Tensor tensor;
    with_gil([&] {
      const nb::object result =
          call(from_package("_tensors", "allocate"), nb::handle(allocator.get()),
               nb::handle(streams.get()), to_tuple(spec.shape), to_python(to_string(spec.dtype)),
               to_python(to_string(spec.device)));
      const nb::object made = result[0];
      tensor = Importer().one(made, "the allocator's result", Use::write);
      if (nb::cast<bool>(result[1])) tensor = with_original(tensor, made);
    });
    return tensor;
  };
}

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def_prop_ro("shape", [](const Tensor& self) { return to_tuple(self.shape()); })
      .def_prop_ro("dtype", [](const Tensor& self) { return to_python(to_string(self.dtype())); })
      .def_prop_ro("device", [](const Tensor& self) { return to_python(to_string(self.device())); })
      .def_prop_ro("nbytes", &Tensor::nbytes)
      .def_prop_ro("__array_interface__", &array_interface)
      .def("numpy",
           [](nb::handle_t<Tensor> self) {
             return call(from_package("_tensors", "to_numpy"), self);
           })
      .def("torch", &to_torch)
      .def("__dlpack__", &to_dlpack, nb::kw_only(), or_none("stream"), or_none("max_version"),
           or_none("dl_device"), or_none("copy"))
      .def("__dlpack_device__", &dlpack_device)
      .def("__repr__", [](const Tensor& self) {
        return to_python("<manyworld.Tensor " + to_string(self.spec()) + ">");
      });
  module.def("_know_torch",
             [](nb::object type, nb::object exporter, nb::object is_neg, nb::object detach) {
               torch = {type.release(), exporter.release(), is_neg.release(), detach.release()};
             });
}

}  // namespace manyworld::python
