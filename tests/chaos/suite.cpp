// Instantiates the chaos suite for the routes of support/routes.cpp.
#include "chaos/suite.hpp"

#include <utility>

namespace manyworld::test {

WorldOptions Chaos::watched_options(int size, std::string name) {
  WorldOptions result = options(size, std::move(name));
  result.timeout = short_timeout;
  return result;
}

Puppet start_puppet(const WorldOptions& options, int rank, const World& world, Where where) {
  Puppet puppet(options, rank);
  puppet.wait_ready(where);
  until([&] { return world.peer(rank).pid() == puppet.pid(); }, where);
  return puppet;
}

INSTANTIATE_TEST_SUITE_P(, Chaos, ::testing::ValuesIn(every_route()),
                         ::testing::PrintToStringParamName());

}  // namespace manyworld::test
