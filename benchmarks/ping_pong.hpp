// PingPong: round trips in a world of two, with any of Manyworld's receive calls.
#pragma once

#include <cstddef>
#include <manyworld/manyworld.hpp>

#include "case.hpp"

namespace manyworld::bench {

enum class ReceiveCall { recv_into, recv, recv_any };

/// One rank's end. As in the `latency` case, a rank always sends the same buffer, a receive is
/// posted ahead of its message, and each message carries its number at both ends.
class PingPong {
 public:
  /// `inbox` is the world's, and nothing else may arrive in it meanwhile.
  PingPong(World world, Inbox inbox, std::size_t bytes);

  /// Warms up, runs for about `duration` and returns the mean half round trip, in microseconds.
  double lead(ReceiveCall call, Seconds duration);
  /// Replies until the other rank's `lead` is over.
  void follow(ReceiveCall call);

 private:
  Work<Message> post(ReceiveCall call);
  void send(Tag tag);
  /// Checks the message, lets go of it and returns its tag.
  Tag take(Work<Message> receive) const;
  void round_trip(ReceiveCall call, Tag tag);

  World world_;
  Inbox inbox_;
  int other_;
  Tensor out_;
  Tensor in_;
  unsigned char number_ = 0;
};

}  // namespace manyworld::bench
