// Fabric: the shared memory through which the ranks of one NCCL communicator meet and move bytes.
#pragma once

#include <nccl.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "system.hpp"

namespace gpu_double {

/// What a rank tells the others at init. They read it once `present` is set.
struct RankInfo {
  std::atomic<bool> present;
  int version;
  int max_ctas;
  int physical_device;
  std::size_t host;
  std::size_t key_hash;
  /// Whether it has begun its first collective.
  std::atomic<bool> in_ring;
  /// A futex that is bumped whenever something changes that this rank may be waiting for.
  std::atomic<std::uint32_t> wake_count;
};

/// One direction between two ranks. It carries chunks with no sizes and no tags.
struct Pipe {
  static constexpr std::size_t chunk_size = std::size_t{256} << 10U;
  static constexpr std::int64_t depth = 4;

  /// The directions that the sender has asked to connect, in each of at most two rounds.
  std::array<std::atomic<unsigned>, 2> wanted_directions;
  std::atomic<std::int64_t> sends_begun;
  std::atomic<std::int64_t> receives_begun;
  /// In chunks. After an abort either may run ahead of the other by any amount.
  std::atomic<std::int64_t> written;
  std::atomic<std::int64_t> taken;
  std::array<std::array<std::byte, chunk_size>, depth> chunks;

  std::byte* chunk_buffer(std::int64_t chunk) {
    return chunks[static_cast<std::size_t>(chunk % depth)].data();
  }
};

/// Starts the thread that introduces the ranks to each other. As in NCCL, it and its socket are
/// leaked unless every rank comes.
bool start_root(ncclUniqueId& id);

/// No wait here ever notices that another rank is frozen or dead. Only `abort` ends it.
class Fabric {
 public:
  Fabric(int size, int rank);

  /// Gets the memory from the root. False if aborted first, or out of descriptors or memory.
  bool attach(const ncclUniqueId& id);
  /// Any thread may call it, at any time.
  void abort();
  [[nodiscard]] const std::atomic<bool>& aborted() const { return aborted_; }

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] RankInfo& rank_info(int rank) const;
  [[nodiscard]] Pipe& pipe(int from, int to) const;

  void wake(int rank) const;
  /// Sleeps until `condition` holds, which it tries after every `wake`. False if aborted first.
  bool await(const std::function<bool()>& condition) const;

 private:
  [[nodiscard]] Descriptor fetch_memory(const ncclUniqueId& id) const;

  int size_;
  int rank_;
  Descriptor abort_signal_;
  Pages pages_;
  std::atomic<bool> attached_{false};
  std::atomic<bool> aborted_{false};
};

}  // namespace gpu_double
