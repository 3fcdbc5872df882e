// A Tensor from and to a DLPack capsule.
#pragma once

#include "gil.hpp"
#include "manyworld/tensor.hpp"

namespace manyworld::python {

struct Unpacked {
  Tensor tensor;
  bool read_only = false;
};

/// Takes the capsule's memory over. Throws Exception if Manyworld cannot use it.
Unpacked unpack(nb::handle capsule);

/// `versioned` asks for DLPack 1, and otherwise it is the form that came before.
nb::object pack(const Tensor& tensor, bool versioned);

}  // namespace manyworld::python
