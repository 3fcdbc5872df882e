// Counts the process's free descriptors.
#include "link/descriptor_budget.hpp"

#include <poll.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <span>
#include <utility>

#include "core/process.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

struct ClaimedDescriptors {
  std::atomic<std::size_t> count{0};
};

/// What one step of a handshake opens and closes again, and the beacon.
constexpr std::size_t passing_descriptors = 4;

std::size_t margin_under(std::size_t limit) { return std::clamp<std::size_t>(limit / 16, 16, 256); }

}  // namespace

void DescriptorClaim::set(std::size_t count) noexcept {
  if (count != count_)
    per_process<ClaimedDescriptors>().count += count - std::exchange(count_, count);
}

std::size_t descriptor_limit() {
  rlimit limits{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_NOFILE, &limits);
  return std::min<rlim_t>(limits.rlim_cur, INT_MAX);
}

std::size_t count_free_descriptors(std::size_t limit, std::size_t enough) {
  struct stat folder {};
  if (stat("/proc/self/fd", &folder) != 0 || folder.st_size <= 0) {
    return poll_free_descriptors(limit, enough);
  }
  return limit - std::min(limit, static_cast<std::size_t>(folder.st_size));
}

// From the top down, since the kernel hands out the lowest numbers first.
std::size_t poll_free_descriptors(std::size_t limit, std::size_t enough) {
  std::array<pollfd, 256> entries{};
  std::size_t found = 0;
  for (std::size_t next = limit; next != 0 && found < enough;) {
    const std::span batch = std::span(entries).first(std::min(entries.size(), next));
    for (pollfd& entry : batch) entry = {static_cast<int>(--next), 0, 0};
    poll(batch.data(), batch.size(), 0);
    found += static_cast<std::size_t>(std::ranges::count(batch, POLLNVAL, &pollfd::revents));
  }
  return found;
}

DescriptorBudget::DescriptorBudget(std::optional<std::size_t> reserve) : reserve_(reserve) {
  if (const std::size_t limit = descriptor_limit(); reserve && *reserve >= limit) {
    throw_error(Errc::invalid_argument, "descriptor_reserve must be below the limit of ", limit,
                " open files (ulimit -n), not ", *reserve);
  }
}

std::size_t DescriptorBudget::reserve(std::size_t limit) const {
  return reserve_.value_or(std::min<std::size_t>(limit / 8, 1024));
}

bool DescriptorBudget::has_room(std::size_t wanted) const {
  const std::size_t limit = descriptor_limit();
  const std::size_t needed =
      reserve(limit) + margin_under(limit) + per_process<ClaimedDescriptors>().count + wanted;
  return count_free_descriptors(limit, needed) >= needed;
}

std::size_t DescriptorBudget::handshakes_in_margin() {
  return (margin_under(descriptor_limit()) - passing_descriptors) / descriptors_per_handshake / 2;
}

std::string DescriptorBudget::explain() const {
  const std::size_t limit = descriptor_limit();
  return cat("has no descriptors to spare: its limit is ", limit, " open files, and ",
             reserve(limit),
             " are left to the program (descriptor_reserve); raise its ulimit -n, or lower that");
}

}  // namespace manyworld::detail
