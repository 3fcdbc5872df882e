// Pure core: which of a session's sends may go next, given the receiver's credit and wants.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/list.hpp"
#include "manyworld/fwd.hpp"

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
  void remove(Send& send) noexcept;
  void unhold(Send& send) noexcept;
  /// Takes the next send out and charges its cost.
  Turn next();
  /// Whether a new send would be the next, and could go. If so, `charge` stands for `push` and
  /// `next`.
  [[nodiscard]] bool clear() const noexcept { return queued_.empty() && !blocked(); }
  void charge(std::size_t cost) noexcept { credit_ -= static_cast<std::int64_t>(cost); }

  void grant(std::uint32_t bytes) noexcept { credit_ += bytes; }
  void want(std::uint64_t id, std::optional<Tag> tag) { wants_.push_back({id, tag, false}); }
  void unwant(std::uint64_t id);

  [[nodiscard]] const List<Send>& queued() const noexcept { return queued_; }
  [[nodiscard]] bool blocked() const noexcept { return credit_ <= 0; }

 private:
  struct Want {
    std::uint64_t id;
    std::optional<Tag> tag;
    /// No send of its tag is ready.
    bool dry;
  };

  Turn next_wanted();
  [[nodiscard]] Send* first_ready(const std::optional<Tag>& filter) const;
  void reconsider(Tag tag) noexcept;

  List<Send> queued_;
  std::size_t held_ = 0;
  /// Every queued send is held or behind one that is.
  bool stuck_ = false;
  std::int64_t credit_ = 0;
  std::vector<Want> wants_;
};

}  // namespace manyworld::detail
