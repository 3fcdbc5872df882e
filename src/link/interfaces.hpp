// This machine's own addresses, from its network interfaces and never from its host name.
#pragma once

#include <string_view>
#include <vector>

#include "link/address.hpp"

namespace manyworld::detail {

/// The address of the first interface that has one, of those in a list with commas. Throws
/// Exception, naming the interfaces that exist.
Endpoint interface_address(std::string_view names);

/// Where a socket that listens on `wildcard` can be reached, likeliest first: the interface with
/// the default route, then the others, then loopback.
std::vector<Endpoint> addresses_under(const Endpoint& wildcard);

/// Whether this machine is known not to have the IP address of `endpoint`.
bool is_gone(const Endpoint& endpoint);

}  // namespace manyworld::detail
