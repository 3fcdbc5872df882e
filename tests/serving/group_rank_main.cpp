// One rank of a replica, for group_test.cpp. Its arguments are the pool's address, the group's
// address, its rank, the size and the watchdog's milliseconds.
//
// A request whose metadata is a rank and a signal, such as "1 9", makes that rank send itself the
// signal while the others are in a collective. That happens in its first attempt alone.
#include <csignal>
#include <span>
#include <sstream>

#include "group_model.hpp"

int main(int argc, char** argv) try {
  using namespace manyworld;
  const std::span arguments(argv, static_cast<std::size_t>(argc));
  if (arguments.size() != 6) return 2;
  const Duration timeout = std::chrono::milliseconds(std::stoi(arguments[5]));
  WorldManager manager({.log_level = LogLevel::off});
  const World world = manager.join({.name = "shards",
                                    .rank = std::stoi(arguments[3]),
                                    .size = std::stoi(arguments[4]),
                                    .address = arguments[2],
                                    .timeout = timeout});
  Replica replica({.address = arguments[1],
                   .world = {.timeout = timeout},
                   .manager = {.log_level = LogLevel::off},
                   .resumable = true,
                   .group = world});
  const GeneratorHandler handler = [&](const Request& request) {
    int victim = -1;
    int signal = 0;
    std::istringstream(request.metadata) >> victim >> signal;
    const bool strikes =
        signal != 0 && victim == world.rank() && request.attempt == 1 && !request.replaying;
    return test::sharded_model(world, request, [=](std::int64_t) {
      if (strikes) static_cast<void>(std::raise(signal));
    });
  };
  return replica.run(handler) ? 0 : 1;
} catch (const std::exception&) {
  return 3;
}
