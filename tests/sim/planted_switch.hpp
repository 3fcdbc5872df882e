// Turns on one of the faults that planted.cmake has put into its copies of the library's sources.
#pragma once

#include <cstdlib>
#include <cstring>

namespace manyworld::detail::sim {

inline bool is_planted(const char* fault) {
  static const char* const chosen = std::getenv("MANYWORLD_PLANTED_FAULT");
  return chosen != nullptr && std::strcmp(chosen, fault) == 0;
}

}  // namespace manyworld::detail::sim
