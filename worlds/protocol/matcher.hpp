// Pure core: pairs a session's arrivals with its receives, and keeps the sender's credit.
//
// Messages match in header order and complete in order per tag. No waiting receive ever takes the
// tag of a queued arrival: the caller offers each newcomer to the other list first.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "protocol/send_queue.hpp"
#include "protocol/tag_list.hpp"

namespace manyworld::detail {

struct Receive : ListNode<Receive> {
  std::optional<Tag> tag;
  /// The want that stands for it at the sender, or 0.
  std::uint64_t want = 0;
  bool matched = false;
  /// While it waits, its place among the receives. Once it is matched, that of its message.
  std::uint64_t sequence = 0;
};

struct Arrival : ListNode<Arrival> {
  std::uint64_t sequence = 0;
  Tag tag = 0;
  std::size_t cost = 0;
  /// All of its payload is here.
  bool whole = false;
  Receive* receive = nullptr;
};

/// Something to tell the sender.
struct FlowAction {
  enum class Kind { credit, want, unwant };

  Kind kind;
  /// Bytes, or a want's id.
  std::uint64_t value;
  std::optional<Tag> tag{};

  friend bool operator==(const FlowAction&, const FlowAction&) = default;
};

class Matcher {
 public:
  explicit Matcher(std::size_t window) : window_(static_cast<std::int64_t>(window)) {}

  /// A header has come, using `want` unless that is 0. Queues it, or returns false if the sender
  /// had no right to send it.
  bool arrive(Arrival& arrival, std::uint64_t want);
  /// Returns a message that was matched or delivered to its place in the queue.
  void put_back(Arrival& arrival);
  void remove_queued(Arrival& arrival) noexcept;

  void wait(Receive& receive);
  void stop_waiting(Receive& receive);

  [[nodiscard]] Receive* first_waiting_for(Tag tag) const;
  [[nodiscard]] Arrival* first_queued_for(const std::optional<Tag>& filter) const;
  /// The commit point. `arrival` is queued and `receive` is not waiting.
  void match(Arrival& arrival, Receive& receive);
  /// Two matched messages exchange their receives.
  static void swap_receives(Arrival& one, Arrival& other) noexcept;
  /// A queued or matched message, or null.
  [[nodiscard]] Arrival* find(std::uint64_t sequence) const;
  /// The unfinished message of a matched receive, or null.
  [[nodiscard]] Arrival* matched_with(const Receive& receive) const;
  /// The next queued message of the same tag, or null.
  [[nodiscard]] Arrival* next_queued(const Arrival& queued) const {
    return queued_.next_of_same_tag(queued);
  }

  /// The sender may send without a want.
  [[nodiscard]] bool has_credit() const noexcept { return credit_ > 0; }
  /// The receive that the next message may go to without being queued, if it takes its tag. Null if
  /// there is none.
  [[nodiscard]] Receive* next_in_line() const noexcept {
    return has_credit() && matched().empty() ? waiting().first() : nullptr;
  }
  /// Whether the next message may go to the inbox without being queued.
  [[nodiscard]] bool next_is_for_inbox() const noexcept {
    return has_credit() && queued().empty() && waiting().empty() && matched().empty();
  }
  /// The steps from `arrive` on for a whole message that is never queued. Returns its sequence.
  std::uint64_t pass(std::size_t cost) noexcept {
    credit_ -= static_cast<std::int64_t>(cost);
    return ++sequence_;
  }

  /// Whether no earlier message of its tag is matched and unfinished.
  [[nodiscard]] bool in_turn(const Arrival& arrival) const;
  /// The next matched message of the same tag, or null.
  [[nodiscard]] Arrival* successor(const Arrival& matched) const {
    return matched_.next_of_same_tag(matched);
  }
  void finish(Arrival& matched) noexcept { matched_.remove(matched); }

  /// The session has ended. Takes out what is not whole, and whatever follows it in its tag, so
  /// that what is left is a prefix.
  void cut(List<Arrival>& lost);
  /// Whether `cut` left a gap ahead of this message, so that it must not be put back.
  [[nodiscard]] bool is_cut_off(Tag tag, std::uint64_t sequence) const;

  /// Appends what the sender should now be told. `leftovers` is the part of the window that earlier
  /// sessions with this rank still hold.
  void plan(std::size_t leftovers, std::vector<FlowAction>& actions);
  /// From now on credit is not saved up.
  void credit_every_message() noexcept { least_grant_ = 1; }
  /// The window is its base and an `extension`. The sender keeps what credit it has if that
  /// shrinks.
  void resize_window(std::size_t base, std::size_t extension) noexcept;
  /// The sender has given this much credit back. False if it did not have it.
  bool take_back(std::uint64_t bytes) noexcept;
  [[nodiscard]] std::int64_t credit() const noexcept { return credit_; }
  /// All the credit that the sender has used.
  [[nodiscard]] std::uint64_t spent() const noexcept {
    return static_cast<std::uint64_t>(granted_ - credit_);
  }
  /// False if `plan` would surely append nothing.
  [[nodiscard]] bool has_plans() const noexcept {
    return !stale_wants_.empty() || owed(0) >= least_grant_ || (credit_ <= 0 && unannounced_ != 0);
  }

  [[nodiscard]] const List<Receive>& waiting() const noexcept { return waiting_.items(); }
  [[nodiscard]] const List<Arrival>& queued() const noexcept { return queued_.items(); }
  [[nodiscard]] const List<Arrival>& matched() const noexcept { return matched_.items(); }
  [[nodiscard]] std::size_t queued_cost() const noexcept { return queued_cost_; }

 private:
  [[nodiscard]] std::int64_t owed(std::size_t leftovers) const noexcept {
    return window_ - static_cast<std::int64_t>(queued_cost_ + leftovers) - credit_;
  }

  std::int64_t window_;
  std::int64_t least_grant_ = window_ / 4;
  TagList<Receive> waiting_;
  TagList<Arrival> queued_;
  TagList<Arrival> matched_;
  std::size_t queued_cost_ = 0;
  std::uint64_t sequence_ = 0;
  std::uint64_t receives_ = 0;
  std::unordered_map<Tag, std::uint64_t> first_gap_;

  /// What the sender has left, once it has heard all that we have said.
  std::int64_t credit_ = 0;
  std::int64_t granted_ = 0;
  std::unordered_map<std::uint64_t, Receive*> want_owners_;
  std::uint64_t wants_made_ = 0;
  std::uint64_t wants_used_ = 0;
  std::size_t unannounced_ = 0;
  std::vector<std::uint64_t> stale_wants_;
};

}  // namespace manyworld::detail
