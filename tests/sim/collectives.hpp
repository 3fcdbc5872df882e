// A simulated process's collectives: the real Gate, driven as worlds/collectives/collectives.cpp
// drives it.
#pragma once

#include <array>
#include <vector>

#include "collective/gate.hpp"
#include "session.hpp"

namespace manyworld::detail::sim {

/// One collective or regroup, and the referee's record of it. Its id is its payload.
struct Call {
  enum class Stage { queued, entered, running, ran, confirming, succeeded, failed };
  /// By rank.
  using Meeting = std::array<Call*, max_ranks>;

  [[nodiscard]] bool ended() const noexcept { return stage >= Stage::succeeded; }

  int id = 0;
  Node* node = nullptr;
  bool regroup = false;
  Signature signature;
  RouteOptions ways;
  std::array<Gate::Share, max_ranks> shares{};
  Stage stage = Stage::queued;
  bool cancelled = false;
  /// The program leaves as soon as it has ended.
  bool last = false;
  /// What the gate let it pass with.
  Meeting met{};
  RouteOptions taken;

  /// The process's call before it.
  Call* before = nullptr;
  /// The calls whose results it is in, as far as any rank has had them.
  Meeting used_with{};
};

class Collectives {
 public:
  explicit Collectives(Node& node);

  void post(Call& call);
  /// Cancels all that are unfinished, as a cancel or a timeout of any one does.
  void give_up(Errc why);
  void on_joined(Session& session);
  void on_parted(const Session& session);
  /// Reads the notes that have come, and does all that has become possible.
  void advance();

  /// Null before the first.
  [[nodiscard]] Call* latest() const noexcept { return calls_.empty() ? nullptr : calls_.back(); }
  [[nodiscard]] std::size_t unfinished() const noexcept { return calls_.size() - front_; }

 private:
  void read_notes();
  void send_notes();
  void step(Call& call);
  void step_in_epoch(Call& call);
  void end(Call& call, bool succeeded);

  Node& node_;
  Gate gate_;
  Gate::Actions actions_;
  std::array<Session*, max_ranks> circle_{};
  std::vector<Call*> calls_;
  std::size_t front_ = 0;
};

}  // namespace manyworld::detail::sim
