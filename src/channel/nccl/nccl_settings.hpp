// NCCL's settings, from the environment and from its files.
#pragma once

#include <optional>
#include <string>

namespace manyworld::detail {

struct NcclSetting {
  std::string value;
  /// "the environment", or a file's path.
  std::string source;
};

/// What NCCL takes, or will take, for the variable `name`. It may block.
std::optional<NcclSetting> nccl_setting(const std::string& name);

/// Throws Exception if a setting would let one world's dead peer harm the others.
void check_nccl_settings();

}  // namespace manyworld::detail
