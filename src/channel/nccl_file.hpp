// Which file NCCL is loaded from.
#pragma once

#include <string>

#include "manyworld/export.hpp"

namespace manyworld::detail {

/// Puts `path` in place of the system's copy, and loads nothing. Call it before a GPU is used.
MANYWORLD_API void prefer_nccl_file(std::string path);

/// What to give `dlopen`: the file in MANYWORLD_NCCL_LIBRARY, or the copy that the process has, or
/// the preferred file, or else the system's. Throws Exception if the first two differ.
std::string choose_nccl_file();

}  // namespace manyworld::detail
