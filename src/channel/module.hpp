// Loads a channel's module on first use.
#pragma once

#include <string_view>

#include "channel/channel.hpp"

namespace manyworld::detail {

/// Opens `libmanyworld_NAME.so` from MANYWORLD_MODULE_PATH if that is set, and otherwise from the
/// folder `manyworld` beside this library. It is never closed. Throws Exception.
const ChannelModule& load_channel_module(std::string_view name);

}  // namespace manyworld::detail
