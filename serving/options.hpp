// Checks what a program gives a pool or a replica. Each error names the option.
#pragma once

#include "manyworld/serving.hpp"

namespace manyworld::serving {

/// These throw Exception.
PoolOptions checked(PoolOptions options);
ReplicaOptions checked(ReplicaOptions options);

/// For options that count from 1 to 4,096.
Result<void> check_count(std::size_t value, const char* option);
Result<void> check_model(const std::string& model);
Result<void> check_params(const std::string& params);
Result<void> check_names(const Message& message);

}  // namespace manyworld::serving
