// Passes one tensor between two ranks on the backend given, and prints the route that it took.
#include <chrono>
#include <exception>
#include <iostream>
#include <manyworld/manyworld.hpp>

#if defined(ASIO_VERSION) || defined(SPDLOG_VERSION)
#error "A private dependency of Manyworld has reached its user"
#endif

namespace mw = manyworld;
using namespace std::chrono_literals;

int main(int argc, char** argv) try {
  mw::WorldOptions options{.name = "embedded",
                           .size = 2,
                           .address = "127.0.0.1:0",
                           .backend = mw::parse_backend(argc > 1 ? argv[1] : "auto"),
                           .inline_limit = 0};
  mw::WorldManager first;
  const mw::World receiver = first.join(options);

  options.rank = 1;
  options.address = receiver.address();
  mw::WorldManager second;
  const mw::World sender = second.join(options);

  mw::Work<void> sent = sender.send(mw::Tensor::of({1.0F, 2.0F, 3.0F}), 0, {.timeout = 30s});
  const mw::Message message = receiver.recv(1, {.timeout = 30s}).wait().value();
  sent.wait().value();

  const mw::WorldStatus status = receiver.status();
  std::cout << "received " << to_string(message.tensors.at(0));
  for (const auto& [route, bytes] : status.peers.at(0).counters.bytes) {
    std::cout << ", " << bytes.received << " bytes over " << to_string(route);
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
