// Queues, drops and delays packets.
#include "chaos/delay_line.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace manyworld::tools {

DelayLine::DelayLine(const LinkShape& shape) : shape_(shape), random_(shape.seed) {
  const bool in_range = shape.round_trip.count() >= 0 && shape.queue.count() >= 0 &&
                        shape.megabits_per_second > 0 && shape.loss >= 0 && shape.loss <= 1;
  if (!in_range) {
    throw std::invalid_argument(
        "a link needs a positive rate, a loss from 0 to 1, and no negative round trip or queue");
  }
}

void DelayLine::push(Packet packet, Time now) {
  if (busy_until_ - now > shape_.queue) {
    ++counts_.overflowed;
    return;
  }
  const std::chrono::duration<double, std::micro> sending(
      8 * static_cast<double>(packet.wire_bytes) / shape_.megabits_per_second);
  busy_until_ = std::max(busy_until_, now) + std::chrono::round<Time::duration>(sending);
  if (std::bernoulli_distribution(shape_.loss)(random_)) {
    ++counts_.lost;
    return;
  }
  travelling_.push_back({busy_until_ + shape_.round_trip / 2, std::move(packet)});
}

std::optional<Packet> DelayLine::pop(Time now) {
  if (travelling_.empty() || travelling_.front().arrival > now) return std::nullopt;
  Packet packet = std::move(travelling_.front().packet);
  travelling_.pop_front();
  ++counts_.delivered;
  return packet;
}

DelayLine::Time DelayLine::next_arrival() const {
  return travelling_.empty() ? Time::max() : travelling_.front().arrival;
}

}  // namespace manyworld::tools
