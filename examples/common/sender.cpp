// Sends to the leader, and waits for it whenever it is away.
#include "common/sender.hpp"

#include <cstdint>

#include "common/device.hpp"

namespace demo {
namespace {

/// Sends until the session ends, and returns why it did.
mw::Error send_to(const mw::Peer& leader, const mw::World& world, const mw::Tensor& tensor,
                  mw::Duration interval, LinePrinter& printer) {
  printer.connected(leader);
  // The leader never answers, so this ends only with the session. So `wait_for` on it sleeps
  // for the interval, but returns at once if the leader is lost.
  mw::Work<mw::Message> session = leader.recv();
  do {
    printer.sending(world);
    const mw::Result<void> sent = leader.send(tensor).wait();
    if (!sent) return sent.error();
    printer.sent(world);
  } while (!session.wait_for(interval));

  const mw::Result<mw::Message> end = session.wait();
  if (!end) return end.error();
  return {.code = mw::Errc::incompatible,
          .world = world.name(),
          .cause = "rank 0 sent a message, so it is not this demo"};
}

void keep_sending(const mw::World& world, const mw::Tensor& tensor, mw::Duration interval,
                  LinePrinter& printer) {
  // The library redials by itself. The wait fails only when this process is out of the world.
  while (world.wait_connected(0).wait()) {
    const mw::Peer leader = world.peer(0);
    if (leader && !printer.failed(send_to(leader, world, tensor, interval, printer))) return;
  }
}

}  // namespace

std::jthread start_sender(const mw::World& world, const Options& options, LinePrinter& printer) {
  const auto number = static_cast<float>(number_of(options.program, world.name(), world.rank()));
  const auto count = static_cast<std::int64_t>(options.bytes / sizeof(float));
  const mw::Tensor tensor = on_device(mw::Tensor::full({count}, number), options.device);
  return std::jthread(keep_sending, world, tensor, options.interval, std::ref(printer));
}

}  // namespace demo
