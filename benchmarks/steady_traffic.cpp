// Sends numbered messages from a helper, and checks and counts them in the leader.
#include "steady_traffic.hpp"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "two_ranks.hpp"

namespace manyworld::bench {

void SteadyTraffic::run_sender(const Trial& trial) {
  const Tensor tensor = filled_tensor(trial.bytes);
  WorldManager manager;
  const World world = join_as(1, manager, trial, "traffic", read_word());
  std::vector<Work<void>> in_flight(std::clamp<std::size_t>(16 * mib / trial.bytes, 2, 64));
  for (Tag number = 0;;) {
    for (Work<void>& send : in_flight) {
      if (send.valid()) send.wait().value();
      send = world.send(tensor, 0, {.tag = number++});
    }
  }
}

SteadyTraffic::SteadyTraffic(WorldManager& manager, const Inbox& inbox, const Trial& trial)
    : world_(join_as(0, manager, trial, "traffic", any_local_port, inbox)),
      sender_(std::in_place, trial, role),
      bytes_(trial.bytes) {
  sender_->send_words(world_.address());
  await_on_route(world_, trial);
  while (next_ < 3) take(inbox.recv_any().wait().value());
  restart_count();
}

SteadyTraffic::~SteadyTraffic() {
  sender_.reset();
  static_cast<void>(world_.leave().wait());
}

void SteadyTraffic::take(const Message& message) {
  if (message.tag != next_++ || message.tensors.at(0).nbytes() != bytes_) {
    throw std::runtime_error("a message of the steady traffic is missing or wrong");
  }
}

void SteadyTraffic::restart_count() {
  first_counted_ = next_;
  counting_since_ = Clock::now();
}

}  // namespace manyworld::bench
