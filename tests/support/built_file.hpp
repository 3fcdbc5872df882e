// Finds what the build has made, also after it has been copied into the GPU bundle.
#pragma once

#include <string>

namespace manyworld::test {

/// `path` is in the build folder, as CMake gave it. MANYWORLD_TEST_BUILD_DIR names a copy of that
/// folder to use in its place.
std::string built_file(const std::string& path);

}  // namespace manyworld::test
