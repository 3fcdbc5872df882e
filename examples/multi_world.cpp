// A leader that shares a world of two with each sender, so that losing one does not affect the
// rest.
#include <thread>
#include <vector>

#include "chaos_demo.hpp"
#include "common/launcher.hpp"
#include "common/line_printer.hpp"
#include "common/sender.hpp"
#include "manyworld/manyworld.hpp"

namespace mw = manyworld;

namespace {

/// The whole leader. A loss is one error from `recv_any`, and the next call serves the other
/// worlds. A restarted sender's messages simply start to arrive again.
void receive_from_any(const mw::Inbox& inbox, demo::LinePrinter& printer) {
  for (;;) {
    const mw::Result<mw::Message> message = inbox.recv_any().wait();
    if (message) {
      printer.received(*message);
    } else if (!printer.failed(message.error())) {
      return;
    }
  }
}

/// Process 0 leads every world, and process N is the sender of worldN.
std::vector<demo::WorldInfo> worlds_of(int process, int processes) {
  if (process != 0) return {{.index = process, .rank = 1}};
  std::vector<demo::WorldInfo> worlds;
  for (int index = 1; index < processes; ++index) worlds.push_back({.index = index, .rank = 0});
  return worlds;
}

int run_worlds(const std::vector<demo::WorldInfo>& memberships, const demo::Options& options) {
  demo::LinePrinter printer(options);
  std::vector<std::jthread> threads;
  // Declared last, so destroyed first: that leaves the worlds, which ends the threads.
  mw::WorldManager manager;

  const mw::Inbox inbox = manager.make_inbox();
  threads.emplace_back(receive_from_any, inbox, std::ref(printer));

  std::vector<mw::World> worlds;
  for (const auto& [index, rank] : memberships) {
    mw::WorldOptions world = demo::world_options(options, demo::world_name(index), rank, 2);
    if (rank == 0) world.inbox = inbox;
    worlds.push_back(manager.join(world));  // All of them share one port.
    if (rank != 0) threads.push_back(demo::start_sender(worlds.back(), options, printer));
  }
  printer.run_until_done(worlds);
  return 0;
}

int run(const demo::Options& options) {
  if (options.chaos) return demo::run_chaos(options);
  if (!options.worlds.empty()) return run_worlds(options.worlds, options);
  if (options.rank) return run_worlds(worlds_of(*options.rank, options.size), options);
  return demo::launch_ranks(options);
}

}  // namespace

int main(int argc, char** argv) {
  return demo::run_main(demo::Program::multi_world, argc, argv, run);
}
