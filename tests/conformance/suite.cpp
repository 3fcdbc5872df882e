// Instantiates the conformance suite for the routes of support/routes.cpp.
#include "conformance/suite.hpp"

namespace manyworld::test {
namespace {

std::vector<RouteCase> and_tls_and_gpus(std::vector<RouteCase> routes) {
  routes.push_back(encrypted_route());
  for (const RouteCase& route : gpu_routes()) routes.push_back(route);
  return routes;
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(, Conformance, ::testing::ValuesIn(and_tls_and_gpus(every_route())),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Matching,
                         ::testing::ValuesIn(and_tls_and_gpus(every_route_offered_and_inline())),
                         ::testing::PrintToStringParamName());

}  // namespace manyworld::test
