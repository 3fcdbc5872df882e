// CopyBatch: many tiles that the GPU copies with one launch.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <vector>

#include "gpu/cuda/copy_kernel.hpp"

namespace manyworld::detail {

/// The pinned host memory of one batch.
struct Workspace {
  std::array<Tile, 4096> table;
  /// Pageable memory passes through here, since a kernel cannot reach it.
  alignas(Tile::max_unit) std::array<std::byte, std::size_t{768} << 10U> bounce;
};

/// A GPU's workspaces. Freeing one would wait for the whole GPU, so it keeps as many as were ever
/// in use at once. Thread-safe.
class Workspaces {
 public:
  using Loan = std::shared_ptr<Workspace>;

  /// It needs the GPU to be current, and throws Exception.
  Loan borrow();

 private:
  std::mutex mutex_;
  std::vector<Workspace*> idle_;
  std::size_t total_ = 0;
};

/// Its calls need the GPU to be current, and throw Exception. It must outlive the stream's work.
/// One that fills its workspace runs in parts.
class CopyBatch {
 public:
  CopyBatch(const CopyKernel& kernel, Workspaces& workspaces, const OwnStream& stream)
      : kernel_(kernel), workspaces_(workspaces), stream_(stream) {}

  /// Each side is on this GPU or in pinned memory.
  void add(const Tile& tile);
  /// These take any host memory on one side.
  void add_from_host(const Tile& tile);
  void add_to_host(const Tile& tile);
  /// Copies what has been added, in any order, and waits for it.
  void run();

 private:
  void make_room(std::size_t bounce_bytes);
  /// The next part of the bounce memory, with room in the table for its tile.
  Tile::Side take_bounce(const Tile& tile);

  const CopyKernel& kernel_;
  Workspaces& workspaces_;
  const OwnStream& stream_;
  Workspaces::Loan workspace_;
  std::size_t tiles_ = 0;
  std::size_t bounce_used_ = 0;
  /// What the CPU copies out of the bounce memory once the GPU has filled it.
  std::vector<Tile> deliveries_;
};

}  // namespace manyworld::detail
