// Binds the library's client of torch's store, for _torch_store.py.
#include <vector>

#include "convert.hpp"
#include "link/store_rejoiner.hpp"
#include "module.hpp"

namespace manyworld::python {

void bind_torch_store(nb::module_& module) {
  using detail::StoreRejoiner;
  nb::class_<StoreRejoiner>(module, "_StoreRejoiner")
      .def("__init__",
           [](StoreRejoiner* self, nb::handle host, std::uint16_t port, nb::handle arrival_key,
              const nb::list& flags) {
             std::vector<std::string> keys;
             for (const nb::handle flag : flags) keys.push_back(string_from(flag, "flag"));
             new (self) StoreRejoiner(string_from(host, "host"), port,
                                      string_from(arrival_key, "arrival_key"), std::move(keys));
           })
      .def(
          "add_flag",
          [](StoreRejoiner& self, nb::handle key) { self.add_flag(string_from(key, "key")); },
          nb::arg("key"))
      .def("stop", &StoreRejoiner::stop);
}

}  // namespace manyworld::python
