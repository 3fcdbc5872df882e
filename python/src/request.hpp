// What a handler is given and what it returns, between C++ and Python.
#pragma once

#include <vector>

#include "manyworld/serving/request.hpp"
#include "tensors.hpp"

namespace manyworld::python {

/// Call these on the thread that was given the requests, since only it may touch their `state`.
nb::object to_python(Request request);
nb::list to_python(std::vector<Request> requests);

Message message_from(Importer& importer, nb::handle tensors, nb::handle tag, nb::handle metadata);
/// Tensors, a Reply, a Message or None.
Message output_from(Importer& importer, nb::handle output);

}  // namespace manyworld::python
