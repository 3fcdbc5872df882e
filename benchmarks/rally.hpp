// Rally: ping-pong in a world of two, by any of Manyworld's ways to receive.
#pragma once

#include <cstddef>
#include <manyworld/manyworld.hpp>

#include "case.hpp"

namespace manyworld::bench {

enum class Receive { recv_into, recv, recv_any };

/// One rank's end. As in the `latency` case, a rank always sends the same buffer, a receive is
/// posted ahead of its message, and each message carries its number at both ends.
class Rally {
 public:
  /// `inbox` is the world's, and nothing else may arrive in it during a rally.
  Rally(World world, Inbox inbox, std::size_t bytes);

  /// Warms up, plays for about `duration` and returns the mean half round trip, in microseconds.
  double lead(Receive way, Seconds duration);
  /// Replies until the other rank's `lead` is over.
  void follow(Receive way);

 private:
  Work<Message> post(Receive way);
  void send(Tag tag);
  /// Checks the message, lets go of it and returns its tag.
  Tag take(Work<Message> receive) const;
  void round_trip(Receive way, Tag tag);

  World world_;
  Inbox inbox_;
  int other_;
  Tensor out_;
  Tensor in_;
  unsigned char number_ = 0;
};

}  // namespace manyworld::bench
