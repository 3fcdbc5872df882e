// Instantiates the chaos suite for the routes of support/routes.cpp.
#include "chaos/suite.hpp"

#include <utility>

namespace manyworld::test {

WorldOptions Chaos::short_timeout_options(int size, std::string name) {
  WorldOptions result = options(size, std::move(name));
  result.timeout = short_timeout;
  return result;
}

DrivenProcess start_process(const WorldOptions& options, int rank, const World& world,
                            Where where) {
  DrivenProcess process(options, rank, where);
  process.wait_ready(where);
  until([&] { return world.peer(rank).pid() == process.pid(); }, where);
  return process;
}

void talk(const World& world, DrivenProcess& process, int process_rank, Where where) {
  for (const std::size_t bytes : {small, large}) {
    Work<void> send = world.send(numbered(1, bytes), process_rank);
    process.post(world.rank(), 2, bytes, 0, where);
    if (number_in(world.recv(process_rank), where) != 2 ||
        process.receive(world.rank(), where) != 1) {
      give_up("the wrong message arrived", where);
    }
    finish(send, where);
    process.run({"finish", where});
  }
}

INSTANTIATE_TEST_SUITE_P(, Chaos, ::testing::ValuesIn(every_route()),
                         ::testing::PrintToStringParamName());

}  // namespace manyworld::test
