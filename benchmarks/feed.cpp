// Feed: a world in which a helper sends to this process as fast as it can.
#include "feed.hpp"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "two_ranks.hpp"

namespace manyworld::bench {

void Feed::run_sender(const Trial& trial) {
  const Tensor tensor = filled_tensor(trial.bytes);
  WorldManager manager;
  const World world = join_as(1, manager, trial, "feed", hear());
  std::vector<Work<void>> in_flight(std::clamp<std::size_t>(16 * mib / trial.bytes, 2, 64));
  for (Tag number = 0;;) {
    for (Work<void>& send : in_flight) {
      if (send.valid()) send.wait().value();
      send = world.send(tensor, 0, {.tag = number++});
    }
  }
}

Feed::Feed(WorldManager& manager, const Inbox& inbox, const Trial& trial)
    : world_(join_as(0, manager, trial, "feed", any_local_port, inbox)),
      sender_(std::in_place, trial, role),
      bytes_(trial.bytes) {
  sender_->tell(world_.address());
  await_on_route(world_, trial);
  while (next_ < 3) take(inbox.recv_any().wait().value());
  restart_count();
}

Feed::~Feed() {
  sender_.reset();
  static_cast<void>(world_.leave().wait());
}

void Feed::take(const Message& message) {
  if (message.tag != next_++ || message.tensors.at(0).nbytes() != bytes_) {
    throw std::runtime_error("a message of the feed is missing or wrong");
  }
}

void Feed::restart_count() {
  first_counted_ = next_;
  counting_since_ = Clock::now();
}

}  // namespace manyworld::bench
