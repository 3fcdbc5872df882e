// Rank 0 sends 1.0 to rank 1 without blocking, and both wait.
#include <iostream>

#include "launch.hpp"

namespace mw = manyworld;
using namespace std::chrono_literals;

namespace {

void send_recv(const mw::WorldOptions& options) {
  if (options.size != 2) throw std::invalid_argument("send_recv needs two ranks");
  mw::WorldManager manager;
  const mw::World world = manager.join(options);
  world.wait_ready({.timeout = 60s}).wait().value();  // value() throws if the result is an error.

  const mw::Tensor tensor = mw::Tensor::of({world.rank() == 0 ? 1.0F : 0.0F});
  if (world.rank() == 0) {
    mw::Work<void> sending = world.send(tensor, 1);
    std::cout << "rank 0 started sending\n";
    sending.wait().value();
  } else {
    mw::Work<mw::Message> receiving = world.recv_into(tensor, 0);
    std::cout << "rank 1 started receiving\n";
    receiving.wait().value();
  }
  std::cout << "rank " << world.rank() << " has " << to_string(tensor) << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  return basics::launch(argc, argv, "Rank 0 sends 1.0 to rank 1.", send_recv);
}
