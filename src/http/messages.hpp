// Turns the bytes of an HTTP request into the bytes of its response.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "manyworld/detail/http_server.hpp"

namespace manyworld::detail {

/// The response to the request that starts with `received`, or nothing if more must arrive first.
/// There is always a response if the client has `finished` sending, or has sent 16 KiB.
std::optional<std::string> respond_to(std::string_view received, bool finished,
                                      const HttpServer::Handler& handler);

}  // namespace manyworld::detail
