// CopyBatch: many tiles that the GPU copies with one launch.
#include "gpu/cuda/copy_batch.hpp"

#include <utility>

namespace manyworld::detail {

Workspaces::Loan Workspaces::borrow() {
  std::unique_lock lock(mutex_);
  if (idle_.empty()) {
    // Pinning is slow, so it is done for several at a time.
    constexpr std::size_t count = 4;
    total_ += count;
    idle_.reserve(total_);
    lock.unlock();
    const Driver& driver = Driver::get();
    void* memory = nullptr;
    driver.check(retrying([&] {
                   return driver.allocate_host(
                       &memory, count * sizeof(Workspace),
                       CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
                 }),
                 "allocate pinned host memory for copies");
    lock.lock();
    for (std::size_t i = 0; i < count; ++i) idle_.push_back(static_cast<Workspace*>(memory) + i);
  }
  Workspace* newest = idle_.back();
  idle_.pop_back();
  lock.unlock();
  return {newest, [this](Workspace* returned) {
            const std::lock_guard returning(mutex_);
            idle_.push_back(returned);
          }};
}

void CopyBatch::add(const Tile& tile) {
  make_room(0);
  workspace_->table[tiles_++] = tile;
}

void CopyBatch::add_from_host(const Tile& tile) {
  Tile on_host = tile;
  Tile on_gpu = tile;
  on_gpu.from = on_host.to = take_bounce(tile);
  copy_on_cpu(on_host);
  add(on_gpu);
}

void CopyBatch::add_to_host(const Tile& tile) {
  Tile on_host = tile;
  Tile on_gpu = tile;
  on_gpu.to = on_host.from = take_bounce(tile);
  deliveries_.push_back(on_host);
  add(on_gpu);
}

void CopyBatch::run() {
  if (tiles_ == 0) return;
  kernel_.enqueue({workspace_->table.data(), std::exchange(tiles_, 0)}, stream_);
  stream_.wait();
  for (const Tile& tile : deliveries_) copy_on_cpu(tile);
  deliveries_.clear();
  bounce_used_ = 0;
}

void CopyBatch::make_room(std::size_t bounce_bytes) {
  if (!workspace_) workspace_ = workspaces_.borrow();
  if (tiles_ == workspace_->table.size() ||
      bounce_used_ + bounce_bytes > workspace_->bounce.size()) {
    run();
  }
}

Tile::Side CopyBatch::take_bounce(const Tile& tile) {
  constexpr std::size_t alignment = Tile::max_unit;
  const std::size_t bytes = (tile.bytes() + alignment - 1) / alignment * alignment;
  make_room(bytes);
  return tile.packed_at(&workspace_->bounce[std::exchange(bounce_used_, bounce_used_ + bytes)]);
}

}  // namespace manyworld::detail
