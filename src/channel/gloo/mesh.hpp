// Mesh: a Gloo context over all ranks, whose collectives can be interrupted.
#pragma once

#include <gloo/context.h>
#include <gloo/transport/device.h>
#include <gloo/transport/unbound_buffer.h>

#include <memory>
#include <span>

#include "channel/gloo/meeting.hpp"
#include "link/wire.hpp"

namespace manyworld::detail {

/// Apart from `interrupt`, one thread uses it at a time. Its calls throw what Gloo throws.
class Mesh final : public gloo::Context {
 public:
  using Buffer = gloo::transport::UnboundBuffer;

  Mesh(std::shared_ptr<gloo::transport::Device> device, int own_rank, int ranks);

  /// Once for every other rank, before the first collective.
  void connect(int peer, OwnedSocket socket);

  /// The pieces as one buffer, without a copy. No transfer may span two of them. Gloo's `ptr` is
  /// good only for this rank's own piece, which is the only one that a collective copies itself.
  [[nodiscard]] std::unique_ptr<Buffer> join(std::span<const Bytes> pieces) const;

  /// From any thread: makes every transfer and wait throw, now and for good. It does not block.
  void interrupt() const;

 private:
  class Transport;
  class Interruptible;

  [[nodiscard]] Transport& transport() const;
};

}  // namespace manyworld::detail
