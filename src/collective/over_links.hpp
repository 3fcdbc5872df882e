// The collectives' own algorithms, for host memory and the links.
#pragma once

#include <optional>

#include "channel/group.hpp"
#include "collective/fold.hpp"
#include "manyworld/work.hpp"

namespace manyworld::detail {

/// A stream of bytes to and from each other rank. Memory stays in use until its Work has ended.
class PeerStreams {
 public:
  virtual ~PeerStreams() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  virtual Work<void> send(int peer, Bytes bytes) = 0;
  /// With a `fold`, what comes is combined with `bytes` and does not replace them.
  virtual Work<void> receive(int peer, Bytes bytes, const std::optional<Fold>& fold) = 0;
  /// Whether there are two ranks, and they share memory. Both get the same answer.
  [[nodiscard]] virtual bool is_shm_pair() const = 0;
  /// It lasts until all Works have ended.
  virtual Bytes scratch(std::size_t bytes) = 0;
};

/// Blocks. If it throws, some transfers may not have ended.
void run_over_links(const GroupCall& call, PeerStreams& streams);

/// Fills the outputs of a collective whose payloads came with their entries. `payloads` are by
/// rank, with this rank's own contribution among them, and have the sizes that `incoming` gives.
void complete_from(const GroupCall& call, std::span<const std::byte* const> payloads);

}  // namespace manyworld::detail
