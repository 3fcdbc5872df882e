// DescriptorBudget: whether a connection may be made without taking the program's descriptors.
//
// From the process's limit down come the program's reserve, the library's margin, and the room for
// sessions. The margin serves a few handshakes when there is no room, so that a full process can
// still refuse with a reason, take a member back and give its status.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace manyworld::detail {

/// What a handshake holds between two of its steps, and a new session until it watches its peer.
inline constexpr std::size_t descriptors_per_handshake = 2;

/// Descriptors that are about to be opened. Every budget in the process counts them as open.
class DescriptorClaim {
 public:
  explicit DescriptorClaim(std::size_t count = 0) noexcept { set(count); }
  DescriptorClaim(const DescriptorClaim&) = delete;
  DescriptorClaim& operator=(const DescriptorClaim&) = delete;
  ~DescriptorClaim() { set(0); }

  void set(std::size_t count) noexcept;

 private:
  std::size_t count_ = 0;
};

/// The process's limit as it is now.
std::size_t descriptor_limit();
/// How many more descriptors the process can open. It may stop counting at `enough`.
std::size_t count_free_descriptors(std::size_t limit, std::size_t enough);
/// The same without /proc, which has the count only from Linux 6.2 on.
std::size_t poll_free_descriptors(std::size_t limit, std::size_t enough);

/// It keeps no count of its own, since the program opens descriptors and may change the limit.
class DescriptorBudget {
 public:
  DescriptorBudget() = default;
  /// As ManagerOptions::descriptor_reserve. Throws Exception if that leaves nothing.
  explicit DescriptorBudget(std::optional<std::size_t> reserve);

  /// Whether `wanted` more can be opened, and the reserve and the margin are still left.
  [[nodiscard]] bool has_room(std::size_t wanted) const;
  /// How many handshakes of one direction the margin serves at a time.
  [[nodiscard]] static std::size_t handshakes_in_margin();
  /// Why there is no room, and what to do. It follows a subject, such as "it".
  [[nodiscard]] std::string explain() const;

 private:
  [[nodiscard]] std::size_t reserve(std::size_t limit) const;

  std::optional<std::size_t> reserve_;
};

}  // namespace manyworld::detail
