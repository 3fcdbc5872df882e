// Lists the routes. A new link or channel joins every suite by one line in `every_route`.
#include "support/routes.hpp"

namespace manyworld::test {

std::vector<RouteCase> every_route() {
  std::vector<RouteCase> routes;
  routes.push_back({"shm", Backend::automatic, default_inline_limit, Route::shm, Route::shm});
  routes.push_back({"tcp", Backend::tcp, default_inline_limit, Route::tcp, Route::tcp});
#if defined(MANYWORLD_TEST_GLOO)
  routes.push_back({"gloo", Backend::gloo, 0, Route::shm, Route::gloo});
#endif
  return routes;
}

RouteCase encrypted_route() {
  return {.name = "tls",
          .backend = Backend::tcp,
          .inline_limit = default_inline_limit,
          .link = Route::tcp,
          .payload = Route::tcp,
          .encrypted = true};
}

std::vector<RouteCase> gpu_routes() {
#if defined(MANYWORLD_TEST_DOUBLE)
  return {{"cuda_ipc", Backend::automatic, 0, Route::shm, Route::cuda_ipc, true, Route::cuda_ipc},
          {"nccl", Backend::nccl, 0, Route::shm, Route::nccl, true, Route::nccl},
          {"staged", Backend::tcp, default_inline_limit, Route::tcp, Route::tcp, true}};
#else
  return {};
#endif
}

std::vector<RouteCase> every_route_offered_and_inline() {
  std::vector<RouteCase> routes;
  for (RouteCase route : every_route()) {
    routes.push_back(route);
    const bool offered = route.inline_limit == 0;
    route.name += offered ? "_inline" : "_offered";
    route.inline_limit = offered ? default_inline_limit : 0;
    routes.push_back(route);
  }
  return routes;
}

}  // namespace manyworld::test
