// Fuzzes the reading of HTTP requests.
#include "harness.hpp"
#include "http/messages.hpp"

namespace manyworld::detail::fuzz {

std::vector<Buffer> seeds() {
  std::vector<Buffer> all;
  for (const char* text :
       {"GET /metrics?a=b HTTP/1.1\r\nHost: a\r\nAccept: */*\r\nConnection: keep-alive, "
        "close\r\n\r\n",
        "HEAD http://a/livez HTTP/1.0\r\nFolded: a\r\n\tb \r\nUpgrade: h2c\r\n\r\n",
        "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nab",
        "GET / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: gzip, "
        "chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"}) {
    all.push_back(copy_of(bytes_of(text)));
  }
  return all;
}

void test_one(ConstBytes input) {
  const AllocationBound bound((std::size_t{64} << 10U) + 256 * input.size());
  const HttpServer::Handler handler = [](std::string_view path) {
    require(path.starts_with('/'), "a handler gets a path");
    return HttpResponse{};
  };
  const auto early = respond_to(text_of(input), false, handler);
  const auto last = respond_to(text_of(input), true, handler);
  require(last && last->starts_with("HTTP/1.1 "), "a finished request gets a response");
  require(early ? early == last : last->starts_with("HTTP/1.1 400 "), "a cut request gets a 400");
}

}  // namespace manyworld::detail::fuzz
