// A Tensor from and to a DLPack capsule.
//
// nanobind's ndarray is not used, because its deleter takes the GIL even while Python exits.
#include "dlpack.hpp"

#include <nanobind/ndarray.h>

#include <string>

#include "manyworld/error.hpp"

namespace manyworld::python {
namespace {

/// DLManagedTensor.
struct Unversioned {
  static constexpr const char* name = "dltensor";
  static constexpr const char* used_name = "used_dltensor";

  nb::dlpack::dltensor tensor;
  void* context = nullptr;
  void (*deleter)(Unversioned*) = nullptr;
};

/// DLManagedTensorVersioned.
struct Versioned {
  static constexpr const char* name = "dltensor_versioned";
  static constexpr const char* used_name = "used_dltensor_versioned";

  std::uint32_t major = 1;
  std::uint32_t minor = 1;
  void* context = nullptr;
  void (*deleter)(Versioned*) = nullptr;
  std::uint64_t flags = 0;
  nb::dlpack::dltensor tensor;
};

/// Writing to a copy is as useless as writing to what is read-only.
constexpr std::uint64_t read_only_or_copied = 3;

[[noreturn]] void refuse(std::string cause) {
  throw Exception({.code = Errc::invalid_argument, .cause = std::move(cause)});
}

Device device_of(const nb::dlpack::dltensor& given) {
  switch (given.device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return {};
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return cuda(given.device.device_id);
    default:
      refuse("it is on neither the CPU nor a CUDA device, but DLPack's device type " +
             std::to_string(given.device.device_type));
  }
}

template <class Managed>
Managed* contents(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, Managed::name) == 0) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::name));
}

template <class Managed>
Tensor adopt(nb::handle capsule, Managed& managed) {
  PyCapsule_SetName(capsule.ptr(), Managed::used_name);
  // NumPy's and torch's deleters may take the GIL themselves, which only with_gil does safely.
  std::shared_ptr<void> owner(&managed, [](Managed* held) {
    if (held->deleter != nullptr) with_gil([held] { held->deleter(held); });
  });
  const nb::dlpack::dltensor& given = managed.tensor;
  const DType dtype{static_cast<DTypeCode>(given.dtype.code), given.dtype.bits, given.dtype.lanes};
  return Tensor::adopt(
      static_cast<std::byte*>(given.data) + given.byte_offset, std::move(owner),
      Shape(given.shape, given.shape + given.ndim), dtype,
      given.strides != nullptr ? Strides(given.strides, given.strides + given.ndim) : Strides(),
      device_of(given));
}

template <class Managed>
nb::object capsule_of(const Tensor& tensor) {
  struct Export {
    Managed managed;
    Tensor owner;
  };
  auto exported = std::make_unique<Export>(Export{{}, tensor});
  Managed& managed = exported->managed;
  const DType dtype = tensor.dtype();
  managed.context = exported.get();
  managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->context); };
  managed.tensor.data = tensor.data();
  managed.tensor.device = {static_cast<std::int32_t>(tensor.device().type), tensor.device().index};
  managed.tensor.ndim = static_cast<std::int32_t>(tensor.shape().size());
  managed.tensor.dtype = {static_cast<std::uint8_t>(dtype.code), dtype.bits, dtype.lanes};
  managed.tensor.shape = const_cast<std::int64_t*>(tensor.shape().data());
  managed.tensor.strides = const_cast<std::int64_t*>(tensor.strides().data());
  PyObject* capsule = PyCapsule_New(&managed, Managed::name, [](PyObject* self) {
    if (auto* unused = contents<Managed>(self)) unused->deleter(unused);
  });
  if (capsule == nullptr) throw nb::python_error();
  static_cast<void>(exported.release());
  return nb::steal(capsule);
}

}  // namespace

Unpacked unpack(nb::handle capsule) {
  if (auto* managed = contents<Unversioned>(capsule.ptr())) return {adopt(capsule, *managed)};
  auto* managed = contents<Versioned>(capsule.ptr());
  if (managed == nullptr || managed->major != 1) refuse("its __dlpack__ gave no DLPack 1 capsule");
  const bool read_only = (managed->flags & read_only_or_copied) != 0;
  return {adopt(capsule, *managed), read_only};
}

nb::object pack(const Tensor& tensor, bool versioned) {
  return versioned ? capsule_of<Versioned>(tensor) : capsule_of<Unversioned>(tensor);
}

}  // namespace manyworld::python
