// The sends by rank that are made while a loss is unreported and the rank is back.
//
// Such a send fails with the loss. If the program reads that error, the message must stay unsent,
// since the program will send it again. If the program drops the Work unread, the message is for
// the replacement. So a copy of it waits here until the program has done one or the other. Under
// the slot's lock.
#pragma once

#include <cstdint>
#include <map>

#include "worlds/runtime/operations.hpp"

namespace manyworld::detail {

class WithheldSends {
 public:
  using Id = std::uint64_t;

  /// How long a send whose Work the program keeps can hold up later ones that it has dropped. It
  /// covers a list of Works that is destroyed from its end.
  static constexpr Duration longest_hold_up = std::chrono::milliseconds(100);

  Id add(SendOp& send);
  void forget(Id id) { entries_.erase(id); }
  /// False if it is no longer here, in which case it is lost.
  bool mark_dropped(Id id, TimePoint now);

  /// The next dropped send that is to go, oldest first, or null. A send whose Work is still held
  /// blocks it, until `longest_hold_up` has passed or unless `last_call` is set: then that send is
  /// forgotten.
  Ref<SendOp> take_next(bool last_call, TimePoint now);

  /// This member is leaving, so the program will not send again: all that are here are to go.
  /// Returns how many of them the program still holds.
  std::size_t release_all();

  /// When `take_next` will have something more; `never` if that depends on the program.
  [[nodiscard]] TimePoint due() const noexcept { return dropped_ == 0 ? never : hold_up_ends_; }
  [[nodiscard]] bool empty() const noexcept { return entries_.empty(); }
  /// Forgets the oldest send if it is still held and there are `limit` or more.
  void make_room(std::size_t limit);

 private:
  struct Entry {
    Ref<SendOp> send;
    bool dropped = false;
  };

  std::map<Id, Entry> entries_;
  Id last_id_ = 0;
  std::size_t dropped_ = 0;
  TimePoint hold_up_ends_ = never;
};

}  // namespace manyworld::detail
