// Serves /metrics, /readyz and /livez for a pool or a replica.
#pragma once

#include <functional>
#include <string>

#include "manyworld/detail/http_server.hpp"

namespace manyworld::serving {

class HttpEndpoint {
 public:
  /// They run one at a time on the endpoint's thread, from the constructor on.
  struct Pages {
    std::function<std::string()> metrics;
    /// Why /readyz answers 503; empty if it answers 200.
    std::function<std::string()> not_ready;
  };

  /// Throws Exception: `invalid_argument`, `address_in_use`, or `unavailable` if `address` is not
  /// this machine's.
  HttpEndpoint(const std::string& address, Pages pages);

  /// With the real port.
  [[nodiscard]] const std::string& address() const noexcept { return server_.address(); }

  /// Frees the port, as the destructor does. It waits for a page that is being made, so hold no
  /// lock that the pages take. Any thread may call it, any number of times, also in a forked child.
  void close() noexcept { server_.close(); }

 private:
  detail::HttpServer server_;
};

}  // namespace manyworld::serving
