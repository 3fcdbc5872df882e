// Option structs from Python's keywords.
#pragma once

#include "gil.hpp"
#include "manyworld/manager.hpp"

namespace manyworld::python {

/// Keys are the fields' names, and None means the default. An unknown key raises TypeError.
WorldOptions world_options_from(const nb::dict& keywords);
ManagerOptions manager_options_from(const nb::dict& keywords);

}  // namespace manyworld::python
