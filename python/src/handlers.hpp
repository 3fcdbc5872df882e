// Runs a replica with a Python handler: a function, a generator function, or one for batches.
#pragma once

#include "gil.hpp"
#include "manyworld/serving/replica.hpp"

namespace manyworld::python {

/// These block as Replica::run does. `report(exception)` logs what the handler has raised. Ctrl-C
/// and SystemExit close the replica, and are raised from here.
void run_handler(Replica& replica, nb::handle handler, nb::handle report,
                 const HandlerOptions& options);
void run_batch_handler(Replica& replica, nb::handle handler, nb::handle report,
                       const BatchOptions& options);

/// A handler's exception as the error of one request, which is `unavailable` for Unhealthy.
Error failure_from(nb::handle exception);

}  // namespace manyworld::python
