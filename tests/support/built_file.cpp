// Implements built_file.
#include "support/built_file.hpp"

#include <cstdlib>
#include <filesystem>

namespace manyworld::test {

std::string built_file(const std::string& path) {
  const char* copy = std::getenv("MANYWORLD_TEST_BUILD_DIR");
  if (copy == nullptr) return path;
  return copy / std::filesystem::path(path).lexically_relative(MANYWORLD_BUILD_DIR);
}

}  // namespace manyworld::test
