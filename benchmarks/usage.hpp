// What this process uses of the machine.
#pragma once

#include <cstddef>
#include <functional>

namespace manyworld::bench {

std::size_t own_threads();

/// Shared pages count in full. What the kernel holds, such as sockets' buffers, does not count.
std::size_t own_resident_bytes();

/// The CPU time of all threads while `activity` runs, in per cent of the time that it takes.
double percent_of_core(const std::function<void()>& activity);

/// Raises the soft limit on descriptors to the hard one.
void allow_all_descriptors();

}  // namespace manyworld::bench
