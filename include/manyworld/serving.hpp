// Pool and Replica: requests that outlive the processes that serve them. Link manyworld::serving.
#pragma once

#include "manyworld/serving/pool.hpp"
#include "manyworld/serving/replica.hpp"
#include "manyworld/serving/request.hpp"
#include "manyworld/serving/status.hpp"
