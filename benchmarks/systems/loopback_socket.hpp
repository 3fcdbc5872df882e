// Connects the two ranks over loopback, for the bare systems.
#pragma once

#include "process/descriptor.hpp"

namespace manyworld::bench {

/// Returns once the other rank has connected too. It has the options of Manyworld's own link, and
/// never blocks.
tools::Descriptor connect_ranks();

}  // namespace manyworld::bench
