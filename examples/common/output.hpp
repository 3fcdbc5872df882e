// Prints whole lines at once, so that those of several threads and processes never mix.
#pragma once

#include <string>

namespace demo {

/// To standard output. If its reader has gone, the process gets SIGPIPE, whichever thread calls.
void say(std::string line);

/// To standard error: reasons, hints and errors.
void remark(std::string line);

}  // namespace demo
