// Parses requests and writes responses with Boost.Beast.
#include "http/messages.hpp"

#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>

#include "core/text.hpp"
#include "core/workers.hpp"

namespace manyworld::detail {
namespace {

namespace http = boost::beast::http;

constexpr std::uint32_t max_header_bytes = 16 * 1024;

std::string serialized(const HttpResponse& response, bool with_body = true) {
  http::response<http::empty_body> header;
  header.result(response.status);
  header.set(http::field::content_type, std::string(response.content_type));
  // A body can hold users' text, which a browser must not take for HTML.
  header.set("X-Content-Type-Options", "nosniff");
  header.set(http::field::allow, "GET, HEAD");
  header.content_length(response.body.size());
  header.keep_alive(false);

  const http::fields::writer writer(header, header.version(), header.result_int());
  const auto parts = writer.get();
  std::string bytes(boost::asio::buffer_size(parts), '\0');
  boost::asio::buffer_copy(boost::asio::buffer(bytes), parts);
  if (with_body) bytes += response.body;
  return bytes;
}

std::string bad_request(std::string_view fault) {
  return serialized({400, cat("malformed request: ", fault, "\n")});
}

/// A target is `/path?query`, or the same after `http://host`.
std::optional<std::string_view> path_of(std::string_view target) {
  constexpr std::string_view scheme = "http://";
  target = target.substr(0, target.find('?'));
  if (target.starts_with('/')) return target;
  if (!target.starts_with(scheme)) return {};
  const std::size_t slash = target.find('/', scheme.size());
  return slash == std::string_view::npos ? "/" : target.substr(slash);
}

HttpResponse call(const HttpServer::Handler& handler, std::string_view path) {
  try {
    return handler(path);
  } catch (...) {
    return {500, cat(printable(current_exception_text()), "\n")};
  }
}

}  // namespace

std::optional<std::string> respond_to(std::string_view received, bool finished,
                                      const HttpServer::Handler& handler) {
  // It stops after the header. No page takes a body.
  http::request_parser<http::empty_body> parser;
  parser.header_limit(max_header_bytes);
  boost::beast::error_code error;
  parser.put(boost::asio::buffer(received.data(), received.size()), error);
  if (error == http::error::need_more) {
    if (received.size() >= max_header_bytes) return bad_request("header limit exceeded");
    if (finished) return bad_request("it ends before its header does");
    return {};
  }
  if (error) return bad_request(error.message());

  const auto& request = parser.get();
  if (request.version() == 11 && request.count(http::field::host) != 1) {
    return bad_request("HTTP/1.1 needs one Host field");
  }
  if (request.method() != http::verb::get && request.method() != http::verb::head) {
    return serialized({405, "use GET or HEAD\n"});
  }
  const auto path = path_of({request.target().data(), request.target().size()});
  if (!path) return bad_request("bad target");
  return serialized(call(handler, *path), request.method() == http::verb::get);
}

}  // namespace manyworld::detail
