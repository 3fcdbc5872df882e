// Asks for a token up front, in programs that know that their ranks are on several machines.
//
// The library would refuse those ranks too, but rank 0 cannot tell them from strangers, and would
// go on waiting for them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace manyworld::tools {

/// What to set, unless the environment has a token or admits strangers.
std::optional<std::string> missing_token();

/// Whether `address` is `localhost` or a loopback IP address, with a port.
bool is_loopback(std::string_view address);

}  // namespace manyworld::tools
