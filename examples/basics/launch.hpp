// The command line that the short examples share.
#pragma once

#include <functional>

#include "manyworld/manyworld.hpp"

namespace basics {

/// A whole `main`. It calls `example` with this rank's options, from `--init_method` and the
/// launcher's environment. With `--ws N` it starts N ranks of this program instead.
int launch(int argc, char** argv, const char* description,
           void (*example)(const manyworld::WorldOptions& options));

/// Returns 0, or prints what `body` throws and returns 1. Lines of output are written whole, so
/// that those of several processes do not mix.
int report_errors(const std::function<void()>& body);

}  // namespace basics
