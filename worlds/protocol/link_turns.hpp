// LinkTurns: which of a session's large sends puts its next chunk on the link.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>

#include "protocol/requests.hpp"

namespace manyworld::detail {

/// The oldest send and the one with the least left take turns. So a short message passes a long
/// one, none waits for ever, and messages of one size go one after the other and do not all end
/// late.
class LinkTurns {
 public:
  [[nodiscard]] bool empty() const noexcept { return by_offer_.empty(); }
  [[nodiscard]] bool contains(const SendRequest& send) const {
    return by_offer_.contains(send.offer);
  }

  void add(SendRequest& send) {
    by_offer_.emplace(send.offer, &send);
    by_rest_.insert(key_of(send));
  }
  void clear() noexcept {
    by_offer_.clear();
    by_rest_.clear();
  }

  /// Calls `load(SendRequest&)`, which moves that send's cursor on. Returns the send if that was
  /// its last chunk, and otherwise null.
  template <class F>
  SendRequest* take_turn(F&& load) {
    oldest_next_ = !oldest_next_;
    const auto chosen = oldest_next_ ? by_offer_.begin() : by_offer_.find(by_rest_.begin()->second);
    SendRequest& send = *chosen->second;
    const Key before = key_of(send);
    std::forward<F>(load)(send);
    auto entry = by_rest_.extract(before);
    if (send.cursor.passed() == send.size.bytes) {
      by_offer_.erase(chosen);
      return &send;
    }
    entry.value() = key_of(send);
    by_rest_.insert(std::move(entry));
    return nullptr;
  }

 private:
  /// The bytes that are left, and the offer.
  using Key = std::pair<std::size_t, std::uint64_t>;
  static Key key_of(const SendRequest& send) noexcept {
    return {send.size.bytes - send.cursor.passed(), send.offer};
  }

  std::map<std::uint64_t, SendRequest*> by_offer_;
  std::set<Key> by_rest_;
  bool oldest_next_ = false;
};

}  // namespace manyworld::detail
