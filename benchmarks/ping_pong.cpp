// Makes, checks and times round trips.
#include "ping_pong.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "two_ranks.hpp"

namespace manyworld::bench {
namespace {

constexpr Tag more_follow_tag = 0;
constexpr Tag last_trip_tag = 1;

}  // namespace

PingPong::PingPong(World world, Inbox inbox, std::size_t bytes)
    : world_(std::move(world)),
      inbox_(std::move(inbox)),
      other_(1 - world_.rank()),
      out_(filled_tensor(bytes)),
      in_(filled_tensor(bytes)) {}

double PingPong::lead(ReceiveCall call, Seconds duration) {
  // Reading the clock would show in the round trip of a small message.
  const std::size_t batch = std::clamp<std::size_t>(mib / out_.nbytes(), 1, 32);
  Seconds mean{};
  for (const Seconds length : {duration / 4, duration}) {
    const Clock::time_point start = Clock::now();
    std::size_t trips = 0;
    do {
      for (std::size_t i = 0; i < batch; ++i) round_trip(call, more_follow_tag);
      trips += batch;
    } while (Clock::now() - start < length);
    mean = Seconds(Clock::now() - start) / trips;
  }
  round_trip(call, last_trip_tag);
  return mean / 2 / std::chrono::microseconds(1);
}

void PingPong::follow(ReceiveCall call) {
  Work<Message> next = post(call);
  while (next.valid()) {
    ++number_;
    const Tag tag = take(std::exchange(next, {}));
    if (tag == more_follow_tag) next = post(call);
    send(tag);
  }
}

Work<Message> PingPong::post(ReceiveCall call) {
  if (call == ReceiveCall::recv_any) return inbox_.recv_any();
  if (call == ReceiveCall::recv) return world_.recv(other_, {.tag = any_tag});
  return world_.recv_into(in_, other_, {.tag = any_tag});
}

void PingPong::send(Tag tag) {
  const std::span<std::byte> bytes = out_.bytes();
  bytes.front() = bytes.back() = std::byte{number_};
  world_.send(out_, other_, {.tag = tag}).wait().value();
}

Tag PingPong::take(Work<Message> receive) const {
  const Message message = receive.wait().value();
  const std::span<std::byte> bytes = message.tensors.at(0).bytes();
  if (bytes.size() != out_.nbytes() || bytes.front() != std::byte{number_} ||
      bytes.back() != std::byte{number_}) {
    throw std::runtime_error("a payload arrived wrong");
  }
  return message.tag;
}

void PingPong::round_trip(ReceiveCall call, Tag tag) {
  ++number_;
  Work<Message> reply = post(call);
  send(tag);
  take(std::move(reply));
}

}  // namespace manyworld::bench
