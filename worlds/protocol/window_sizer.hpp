// Pure core: how far the window of a peer on another machine should be extended.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace manyworld::detail {

/// It needs no clock. A sender that runs out of credit while the program keeps up shows that the
/// path holds more than the window, which then doubles. The runtime grants what the budget allows.
class WindowSizer {
 public:
  /// What is asked for at first. It fills a gigabit link with a round trip of 16 ms.
  static constexpr std::size_t first_extension = std::size_t{2} << 20U;

  /// `most` is 0 for a local peer.
  void start(std::size_t most) noexcept { most_ = most; }

  [[nodiscard]] std::size_t extension() const noexcept { return extension_; }
  void on_resized(std::size_t extension) noexcept { extension_ = extension; }

  /// The program waits for a message whose size it does not say. That counts once.
  void expect_any() noexcept {
    if (!std::exchange(expected_any_, true)) wish_for(first_extension);
  }
  /// The program waits for a large message of this size, or has taken one.
  void expect(std::size_t bytes) noexcept {
    // One is being received, one is on the path, and credit comes back a quarter at a time.
    if (bytes <= most_) wish_for(std::max(first_extension, 4 * bytes));
  }
  /// The sender had to wait, although the window was not full of unread messages. `spent` is all
  /// the credit that it has ever used, and `window` the whole window.
  void on_starved(std::uint64_t spent, std::size_t window) noexcept {
    // Until then it has not heard of the last growth.
    if (spent < grow_again_at_) return;
    grow_again_at_ = spent + window;
    wish_for(std::max(first_extension, 2 * window));
  }

  [[nodiscard]] bool has_wish() const noexcept { return wish_ != 0; }
  /// The extension to ask the budget for, or 0.
  std::size_t take_wish() noexcept { return std::exchange(wish_, 0); }

 private:
  void wish_for(std::size_t bytes) noexcept {
    bytes = std::min(bytes, most_);
    if (bytes > extension_) wish_ = std::max(wish_, bytes);
  }

  std::size_t most_ = 0;
  std::size_t extension_ = 0;
  std::size_t wish_ = 0;
  std::uint64_t grow_again_at_ = 0;
  bool expected_any_ = false;
};

}  // namespace manyworld::detail
