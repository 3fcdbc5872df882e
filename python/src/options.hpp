// Option structs from Python's keywords.
#pragma once

#include "gil.hpp"
#include "manyworld/manager.hpp"

namespace manyworld::python {

/// Keys are the fields' names, and None means the default. An unknown key raises TypeError.
WorldOptions world_options_from(const nb::dict& keywords);
ManagerOptions manager_options_from(const nb::dict& keywords);
/// The same, with a log that calls `log(level, line)`.
ManagerOptions manager_options_from(const nb::dict& keywords, nb::handle log);

}  // namespace manyworld::python
