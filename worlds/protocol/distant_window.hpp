// DistantWindow: extends the window of a distant sender, and takes the extension back.
#pragma once

#include "protocol/session_state.hpp"
#include "protocol/window_sizer.hpp"

namespace manyworld::detail {

/// It tells its WindowSizer what the receiver sees, and the Matcher what the runtime has granted.
/// For a sender that is not distant it does nothing.
class DistantWindow {
 public:
  DistantWindow(SessionState& state, Matcher& matcher) : state_(state), matcher_(matcher) {}

  /// The routes are known now.
  void on_attached();
  /// A receive waits. True if the window should grow for it.
  bool announce(const ReceiveRequest& request) noexcept {
    return state_.routes.distant && expect(request);
  }
  /// An inbox is being read, which is as good as a posted receive.
  void expect_inbox() noexcept { sizer_.expect_any(); }
  /// A payload for the link was offered and not pushed.
  void on_offered(std::size_t bytes) noexcept;
  /// A receive or the inbox has asked for that payload.
  void on_fetched(std::size_t bytes) noexcept { sizer_.expect(bytes); }
  /// The sender has run out of credit.
  void on_starved() noexcept;
  /// Whether the sender has the credit to push a message of this cost.
  [[nodiscard]] bool allows_push(std::size_t cost) const noexcept;

  [[nodiscard]] bool has_wish() const noexcept { return sizer_.has_wish(); }
  /// How far it should be extended, if that is further than it is, and otherwise 0. `prefetched`
  /// counts against the same limit.
  std::size_t take_wish(std::size_t prefetched) noexcept;
  void resize(std::size_t extension);
  [[nodiscard]] std::size_t extension() const noexcept { return sizer_.extension(); }
  /// What is queued or may still come beyond the window's base. It lags behind a smaller extension.
  [[nodiscard]] std::size_t in_use() const noexcept;

 private:
  bool expect(const ReceiveRequest& request) noexcept;

  SessionState& state_;
  Matcher& matcher_;
  WindowSizer sizer_;
};

}  // namespace manyworld::detail
