// PathReport: what the kernel knows of a connection on which there is nothing to read.
#pragma once

#include <cstdint>

#include "core/time_point.hpp"

namespace manyworld::detail {

struct PathReport {
  /// The peer's packets with data, in order or not.
  std::uint64_t packets_received = 0;
  /// Our own packets that were sent again.
  std::uint64_t retransmissions = 0;
  /// Some of the peer's packets wait behind one that was lost.
  bool has_hole = false;
  /// Since the peer's machine last acknowledged anything. It does that for a frozen process too.
  Duration unanswered_for{};
};

}  // namespace manyworld::detail
