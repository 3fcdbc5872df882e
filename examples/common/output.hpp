// The demos print whole lines, as the tools do.
#pragma once

#include "process/output.hpp"

namespace demo {

using manyworld::tools::remark;
using manyworld::tools::say;

}  // namespace demo
