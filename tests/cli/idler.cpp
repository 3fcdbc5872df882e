// A program that knows nothing of chaos: `idler WORLD [crash|leave]` joins, and does that on a
// loss.
#include <cstdlib>
#include <string>
#include <thread>

#include "manyworld/manyworld.hpp"

namespace mw = manyworld;

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  const std::string on_loss = argc > 2 ? argv[2] : "";
  // The command must not depend on the log.
  mw::WorldManager manager({.log_level = mw::LogLevel::off});
  mw::WorldOptions options = mw::options_from_env();
  options.name = argv[1];
  if (const char* folder = std::getenv("SOCKET_DIRECTORY")) options.socket_directory = folder;
  const mw::World world = manager.join(options);
  for (;;) {
    const mw::Result<mw::Message> message = manager.recv_any().wait();
    if (message || message.error().code != mw::Errc::peer_lost) continue;
    if (on_loss == "crash") return 3;
    if (on_loss == "leave") world.leave().wait().value();
    while (on_loss == "leave") std::this_thread::sleep_for(std::chrono::hours(1));
  }
}
