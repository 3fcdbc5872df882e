// Chooses the page for a path.
#include "http_endpoint.hpp"

#include "manyworld/metrics.hpp"

namespace manyworld::serving {
namespace {

detail::HttpResponse page_at(std::string_view path, const HttpEndpoint::Pages& pages) {
  if (path == "/metrics") return {200, pages.metrics(), prometheus_content_type};
  if (path != "/readyz" && path != "/livez") return {404, "try /metrics, /readyz or /livez\n"};
  // /livez asks too, so that it stops answering if the pool or the replica is deadlocked.
  const std::string not_ready = pages.not_ready();
  if (path == "/readyz" && !not_ready.empty()) return {503, not_ready + "\n"};
  return {200, "ok\n"};
}

}  // namespace

HttpEndpoint::HttpEndpoint(const std::string& address, Pages pages)
    : server_(address, "http",
              [pages = std::move(pages)](std::string_view path) { return page_at(path, pages); }) {}

}  // namespace manyworld::serving
