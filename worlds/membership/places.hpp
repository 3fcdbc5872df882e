// Places: who gets a session while descriptors are scarce. A member that is away keeps its place.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "core/time.hpp"
#include "link/descriptor_budget.hpp"

namespace manyworld::detail {

/// One per manager. For the control thread only.
class Places {
 public:
  /// A world's name, and a rank in it.
  using Holder = std::pair<std::string, int>;

  /// How long a place outlasts a member that may never come back.
  static constexpr Duration grace = std::chrono::seconds(30);

  explicit Places(const DescriptorBudget& budget) : budget_(budget) {}

  /// Keeps one descriptor from newcomers, until `release`.
  void keep(const Holder& holder);
  /// The same for `grace` at most. Such places take at most half of the limit, and the oldest go.
  void keep_briefly(const Holder& holder, TimePoint now);
  void release(const Holder& holder);

  [[nodiscard]] bool is_kept(const Holder& holder, TimePoint now);
  /// Whether `wanted` more descriptors can go to somebody who has no place.
  [[nodiscard]] bool has_room_for_newcomer(std::size_t wanted, TimePoint now);
  /// For a dial to somebody who has a place: something to hold during the handshake, or null if it
  /// has to wait for other handshakes.
  [[nodiscard]] std::shared_ptr<void> permit_redial() const;

  [[nodiscard]] const DescriptorBudget& budget() const noexcept { return budget_; }

 private:
  using Expiries = std::list<std::pair<TimePoint, Holder>>;

  void expire(TimePoint now);

  DescriptorBudget budget_;
  std::map<Holder, std::optional<Expiries::iterator>> kept_;
  Expiries expiries_;  // Soonest first.
  /// Each dial that lives on the margin holds a copy.
  std::shared_ptr<int> margin_permits_ = std::make_shared<int>();
};

}  // namespace manyworld::detail
