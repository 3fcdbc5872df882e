// One world, in which rank 0 receives from each other rank in turn and goes on when one dies.
#include <array>
#include <set>
#include <thread>

#include "common/launcher.hpp"
#include "common/line_printer.hpp"
#include "common/sender.hpp"
#include "manyworld/manyworld.hpp"

namespace mw = manyworld;

namespace {

/// Keeps one receive pending for each sender that is present. A sender that has been served goes
/// to the back of the world's callback queue, so they take turns, and a silent one holds nobody up.
/// That queue is serial and also carries the events, so nothing here needs a lock.
class Leader {
 public:
  explicit Leader(demo::LinePrinter& printer) : printer_(printer) {}

  void on_event(const mw::Event& event) {
    if (event.kind != mw::EventKind::peer_joined || event.world.rank() != 0) return;
    if (present_.insert(event.peer.rank()).second) receive(event.world, event.peer.rank());
  }

 private:
  void receive(const mw::World& world, int rank) {
    world.recv(rank).on_done([this, world, rank](const mw::Result<mw::Message>& message) {
      if (message) {
        printer_.received(*message);
      } else if (!printer_.failed(message.error()) || !world.peer(rank)) {
        // Receives from an absent rank fail at once, so ask again only when it has joined.
        present_.erase(rank);
        return;
      }
      receive(world, rank);
    });
  }

  demo::LinePrinter& printer_;
  std::set<int> present_;
};

int run(const demo::Options& options) {
  if (!options.rank) return demo::launch_ranks(options);

  demo::LinePrinter printer(options);
  Leader leader(printer);
  std::jthread sender;
  // Declared last, so destroyed first: that leaves the world, which ends the receives and sends.
  mw::WorldManager manager({.on_event = [&](const mw::Event& event) { leader.on_event(event); }});

  const mw::World world =
      manager.join(demo::world_options(options, "single_world", *options.rank, options.size));
  if (world.rank() != 0) sender = demo::start_sender(world, options, printer);
  printer.run_until_done(std::array{world});
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return demo::run_main(demo::Program::single_world, argc, argv, run);
}
