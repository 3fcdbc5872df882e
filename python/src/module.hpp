// The parts of the extension module, one for each source file that binds something.
#pragma once

#include "gil.hpp"

namespace manyworld::python {

void bind_tensor(nb::module_& module);
void bind_work(nb::module_& module);
void bind_world(nb::module_& module);
void bind_manager(nb::module_& module);
void bind_status(nb::module_& module);

}  // namespace manyworld::python
