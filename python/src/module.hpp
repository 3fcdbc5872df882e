// The parts of the extension module, one for each source file that binds something.
#pragma once

#include "gil.hpp"
#include "manyworld/serving/status.hpp"
#include "manyworld/status.hpp"

namespace manyworld::python {

void bind_tensor(nb::module_& module);
void bind_blocks(nb::module_& module);
void bind_work(nb::module_& module);
void bind_message(nb::module_& module);
void bind_world(nb::module_& module);
void bind_collectives(nb::class_<World>& world);
void bind_manager(nb::module_& module);
void bind_status(nb::module_& module);
void bind_request(nb::module_& module);
void bind_pool(nb::module_& module);
void bind_replica(nb::module_& module);
void bind_torch_store(nb::module_& module);

nb::object to_python(const WorldStatus& status);
nb::object to_python(const ManagerStatus& status);
nb::object to_python(const PoolStatus& status);
nb::object to_python(const ReplicaActivity& activity);

/// A parameter that takes any object, so that its conversion can name it in an error.
inline auto required(const char* name) { return nb::arg(name).none(); }
inline auto or_none(const char* name) { return nb::arg(name) = nb::none(); }

/// Gives the class `close`, and a `with` block that ends in it.
template <class T>
void bind_closing(nb::class_<T>& bound) {
  bound.def("close", &T::close)
      .def("__enter__", [](nb::object self) { return self; })
      .def("__exit__", [](const T& self, const nb::args&) { self.close(); });
}

}  // namespace manyworld::python
