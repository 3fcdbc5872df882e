// Reads how much of a GPU's memory is in use.
#pragma once

#include <cstddef>

#include "manyworld/dtype.hpp"

namespace manyworld::tools {

/// By all processes together, as the driver counts it. Manyworld must have opened the device.
/// Throws std::runtime_error if the driver does not answer.
std::size_t gpu_bytes_in_use(Device device);

}  // namespace manyworld::tools
