// A participant's collectives: the real Gate, driven as worlds/collectives/collectives.cpp
// drives it.
#pragma once

#include <array>
#include <vector>

#include "collective/gate.hpp"
#include "plan.hpp"
#include "records.hpp"

namespace manyworld::detail::sim {

/// One collective or regroup, and what the checks know about it. Its id is its payload.
struct CollectiveCall {
  enum class Stage { queued, entered, running, ran, confirming, succeeded, failed };
  /// By rank.
  using ByRank = std::array<CollectiveCall*, max_ranks>;

  [[nodiscard]] bool ended() const noexcept { return stage >= Stage::succeeded; }

  int id = 0;
  Participant* owner = nullptr;
  bool regroup = false;
  Signature signature;
  RouteOptions route_options;
  std::array<Gate::Share, max_ranks> shares{};
  Stage stage = Stage::queued;
  bool cancelled = false;
  /// The program leaves as soon as it has ended.
  bool last = false;
  /// What the gate let it pass with.
  ByRank met{};
  RouteOptions taken;

  /// The participant's call before it.
  CollectiveCall* previous = nullptr;
  /// The calls whose results it is in, as far as any rank has had them.
  ByRank used_with{};
};

class Collectives {
 public:
  explicit Collectives(Participant& owner);

  void post(CollectiveCall& call);
  /// Cancels all that are unfinished, as a cancel or a timeout of any one does.
  void give_up(Errc why);
  /// The world is closing: gives up, and takes no more notes.
  void close(Errc why);
  void on_joined(SessionRecord& session);
  void on_parted(SessionRecord& session, bool left);
  /// Reads the notes that have come, and does all that has become possible.
  void advance();

  /// Null before the first.
  [[nodiscard]] CollectiveCall* latest() const noexcept {
    return calls_.empty() ? nullptr : calls_.back();
  }
  [[nodiscard]] std::size_t unfinished() const noexcept { return calls_.size() - front_; }

 private:
  void read_notes();
  void on_note(const Participant& from, ConstBytes bytes);
  void send_notes();
  void step(CollectiveCall& call);
  void step_in_epoch(CollectiveCall& call);
  void end(CollectiveCall& call, bool succeeded);

  Participant& owner_;
  Gate gate_;
  Gate::Actions actions_;
  /// By rank.
  std::array<SessionRecord*, max_ranks> sessions_{};
  std::vector<CollectiveCall*> calls_;
  std::size_t front_ = 0;
};

}  // namespace manyworld::detail::sim
