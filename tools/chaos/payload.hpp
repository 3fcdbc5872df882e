// Payloads that prove on arrival that they are whole, and say where in their stream they belong.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "manyworld/message.hpp"

namespace manyworld::tools {

struct Stamp {
  /// Tells senders apart, so that a message in the wrong world is noticed.
  std::uint64_t stream = 0;
  /// Counts from 0 in each session.
  std::uint64_t sequence = 0;
  /// Marks the end of the stream, without which a lost tail would go unseen.
  bool last = false;

  friend bool operator==(const Stamp&, const Stamp&) = default;
};

struct Payload {
  /// Bytes that differ for every stamp, so that a stale buffer cannot pass.
  Tensor tensor;
  /// The stamp, and a checksum of it and the tensor. Send it as the message's metadata.
  std::string metadata;
};

Payload make_payload(const Stamp& stamp, std::size_t bytes);

/// The stamp of a message that is just as `make_payload` made it, on any device; nothing for any
/// other.
std::optional<Stamp> verify_payload(const Message& message);

}  // namespace manyworld::tools
