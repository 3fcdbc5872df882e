// Prints whole lines at once, so that those of several threads and processes never mix.
#pragma once

#include <string>

namespace manyworld::tools {

/// To standard output. If its reader has gone, the process gets SIGPIPE, whichever thread calls.
/// It waits for a slow reader, but drops the line once `Interrupts::any_came()`.
/// Returns the errno of a write that failed otherwise, as on a full disk, or else 0.
int print_line(std::string line);

/// The same to standard error, for reasons, hints and errors.
int print_stderr_line(std::string line);

}  // namespace manyworld::tools
