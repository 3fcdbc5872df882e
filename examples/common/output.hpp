// The demos print whole lines, as the tools do.
#pragma once

#include "process/output.hpp"

namespace demo {

using manyworld::tools::print_line;
using manyworld::tools::print_stderr_line;

}  // namespace demo
