// Slabs: cuts buffers out of large allocations, for memory that is too costly to free.
#include "gpu/slabs.hpp"

#include <algorithm>
#include <bit>

#include "manyworld/error.hpp"

namespace manyworld::detail {
namespace {

std::size_t room_for_buffer(std::size_t bytes) {
  return std::max<std::size_t>((bytes + Slabs::alignment - 1) / Slabs::alignment, 1) *
         Slabs::alignment;
}

}  // namespace

void* Slabs::take(std::size_t bytes) {
  bytes = room_for_buffer(bytes);
  std::unique_lock lock(mutex_);
  Address start = 0;
  std::size_t room = 0;
  if (const auto best = gaps_by_size_.lower_bound({bytes, 0}); best != gaps_by_size_.end()) {
    start = best->second;
    room = remove_gap(start);
  } else {
    lock.unlock();
    Slab slab = make_slab(bytes);
    lock.lock();
    start = reinterpret_cast<Address>(slab.memory.get());
    room = slab.bytes;
    slabs_.emplace(start, std::move(slab));
  }
  if (room > bytes) add_gap(start + bytes, room - bytes);
  return reinterpret_cast<void*>(start);  // NOLINT(performance-no-int-to-ptr)
}

void Slabs::give_back(void* start, std::size_t bytes) {
  auto from = reinterpret_cast<Address>(start);
  Address to = from + room_for_buffer(bytes);
  const std::lock_guard lock(mutex_);
  // Two slabs can lie side by side, but one copy cannot span both.
  if (gaps_.contains(to) && !slabs_.contains(to)) to += remove_gap(to);
  if (const auto next = gaps_.lower_bound(from); next != gaps_.begin() && !slabs_.contains(from)) {
    const auto [before, size] = *std::prev(next);
    if (before + size == from) from -= remove_gap(before);
  }
  add_gap(from, to - from);
}

bool Slabs::has_unused() {
  const std::lock_guard lock(mutex_);
  return find_unused() != slabs_.end();
}

std::shared_ptr<void> Slabs::remove_unused() {
  const std::lock_guard lock(mutex_);
  const auto unused = find_unused();
  if (unused == slabs_.end()) return nullptr;
  remove_gap(unused->first);
  return std::move(slabs_.extract(unused).mapped().memory);
}

Slabs::Slab Slabs::make_slab(std::size_t least_bytes) const {
  const std::size_t bytes = std::bit_ceil(std::max(least_bytes, smallest_slab));
  try {
    return {source_(bytes), bytes};
  } catch (const Exception& error) {
    if (error.code() != Errc::resource_exhausted || bytes == least_bytes) throw;
  }
  return {source_(least_bytes), least_bytes};
}

std::map<Slabs::Address, Slabs::Slab>::iterator Slabs::find_unused() {
  return std::ranges::find_if(slabs_, [&](const auto& each) {
    return gaps_by_size_.contains({each.second.bytes, each.first});
  });
}

void Slabs::add_gap(Address start, std::size_t bytes) {
  gaps_.emplace(start, bytes);
  gaps_by_size_.emplace(bytes, start);
}

std::size_t Slabs::remove_gap(Address start) {
  const std::size_t bytes = gaps_.extract(start).mapped();
  gaps_by_size_.erase({bytes, start});
  return bytes;
}

}  // namespace manyworld::detail
