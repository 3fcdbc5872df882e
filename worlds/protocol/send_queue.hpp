// Pure core: which of a session's sends may go next, given the receiver's credit and wants.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>

#include "manyworld/fwd.hpp"
#include "protocol/tag_list.hpp"

namespace manyworld::detail {

/// What a message costs of the receiver's window, apart from its description and inline payload.
inline constexpr std::size_t message_overhead = 256;

constexpr bool takes(const std::optional<Tag>& filter, Tag tag) noexcept {
  return !filter || *filter == tag;
}

struct Send : ListNode<Send> {
  Tag tag = 0;
  std::size_t cost = 0;
  /// It is not ready to go, and later sends of its tag wait behind it.
  bool held = false;
  std::uint64_t sequence = 0;
};

/// A send may go while any credit is left, so a message larger than the window still moves. With no
/// credit, a want lets one message of its tag go ahead of other tags.
class SendQueue {
 public:
  struct Turn {
    Send* send = nullptr;
    /// The want that it uses, or 0.
    std::uint64_t want = 0;
  };

  void push(Send& send);
  void remove(Send& send);
  void unhold(Send& send);
  /// Takes the next send out and charges its cost.
  Turn next();
  /// Whether a new send would be the next, and could go. If so, `charge` stands for `push` and
  /// `next`.
  [[nodiscard]] bool clear() const noexcept { return queued().empty() && !blocked(); }
  void charge(std::size_t cost) noexcept { credit_ -= static_cast<std::int64_t>(cost); }

  void grant(std::uint32_t bytes) noexcept { credit_ += bytes; }
  /// The credit beyond `kept`.
  [[nodiscard]] std::size_t spare_above(std::size_t kept) const noexcept {
    return blocked() || static_cast<std::size_t>(credit_) < kept
               ? 0
               : static_cast<std::size_t>(credit_) - kept;
  }
  /// Charges that, and returns it.
  std::size_t give_up_above(std::size_t kept) noexcept;
  void want(std::uint64_t id, std::optional<Tag> tag);
  void unwant(std::uint64_t id);

  [[nodiscard]] const List<Send>& queued() const noexcept { return queued_.items(); }
  [[nodiscard]] bool blocked() const noexcept { return credit_ <= 0; }

 private:
  Turn next_wanted();
  [[nodiscard]] Send* first_ready(const std::optional<Tag>& filter) const;
  /// A send of this tag may have become ready.
  void reconsider(Tag tag);
  void try_first_want(const std::optional<Tag>& filter);

  TagList<Send> queued_;
  std::uint64_t sequence_ = 0;
  std::size_t held_ = 0;
  /// Every queued send is held or behind one that is.
  bool stuck_ = false;
  std::int64_t credit_ = 0;
  std::map<std::uint64_t, std::optional<Tag>> wants_;
  std::set<std::pair<std::optional<Tag>, std::uint64_t>> wants_by_tag_;
  /// The oldest want of each tag that may have a send ready.
  std::set<std::uint64_t> wants_to_try_;
};

}  // namespace manyworld::detail
