// The HTTP server behind serving's metrics and probes. It is no part of the API.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "manyworld/export.hpp"

namespace manyworld::detail {

struct HttpResponse {
  unsigned status = 200;
  std::string body{};
  std::string_view content_type = "text/plain; charset=utf-8";
};

/// Answers GET and HEAD on one thread of its own, one request for each connection. No client can
/// make it wait.
class MANYWORLD_API HttpServer {
 public:
  /// Gets the path without its query. If it throws, the client gets a 500.
  using Handler = std::function<HttpResponse(std::string_view path)>;

  /// Listens on `address`, which is `host:port`. Throws Exception, which names `option`.
  HttpServer(std::string_view address, std::string_view option, Handler handler);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  /// With the real port. It stays the same after `close`.
  [[nodiscard]] const std::string& address() const noexcept { return address_; }

  /// Frees the port and drops every client. It waits for a handler that is running, unless that
  /// handler is the caller. Any thread may call it, any number of times. In a forked child it does
  /// nothing.
  void close() noexcept;

 private:
  struct Running;

  std::string address_;
  std::unique_ptr<Running> running_;
};

}  // namespace manyworld::detail
