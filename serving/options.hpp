// Checks the options of a pool or a replica. Each function throws Exception, naming the option.
#pragma once

#include "manyworld/serving.hpp"

namespace manyworld::serving {

PoolOptions checked(PoolOptions options);
ReplicaOptions checked(ReplicaOptions options);

}  // namespace manyworld::serving
