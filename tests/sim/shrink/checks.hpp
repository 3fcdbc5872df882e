// The promises of `shrink`, checked against what the programs of a Cluster see.
#pragma once

#include <stdexcept>

#include "cluster.hpp"

namespace manyworld::detail::sim {

/// What a run has met. In a long one, none may be zero.
struct Counts {
  std::uint64_t worlds = 0;
  std::uint64_t without_rank_0 = 0;
  std::uint64_t shrunk_again = 0;
  std::uint64_t with_a_restarted_rank = 0;
  std::uint64_t beside_a_replaced_process = 0;
  std::uint64_t sums = 0;
  std::uint64_t epochs = 0;
  std::uint64_t left_out = 0;
  std::uint64_t mismatches = 0;
  std::uint64_t finished_after_faults = 0;
};

/// Throws std::logic_error unless `kept`.
template <class... Parts>
void require(bool kept, std::string_view promise, const Parts&... parts) {
  if (!kept) throw std::logic_error(cat("breaks \"", promise, "\": ", parts...));
}

class Checks final : public Cluster::Observer {
 public:
  explicit Checks(Counts& counts) : counts_(counts) {}
  /// With `majorities`, no caller lowers `min_size`.
  void watch(Cluster& cluster, bool majorities);

  void on_outcome(const Process& process) override;
  void on_epoch(const Process& process) override;
  void on_sum(const Member& member) override;

 private:
  [[nodiscard]] Process& process_of(std::uint64_t incarnation) const {
    return cluster_->processes()[incarnation - 1];
  }
  /// Every member is alive, and has it as its shrunk world.
  [[nodiscard]] bool goes_on(const Lineup& lineup) const;
  [[nodiscard]] bool is_open_everywhere(const Process& process) const;
  [[nodiscard]] bool continues_last(const Lineup& lineup) const;
  [[nodiscard]] bool is_known_as_restarted(const Process& member) const;
  void check_members(const Lineup& lineup);
  void check_groups();

  Counts& counts_;
  Cluster* cluster_ = nullptr;
  bool majorities_ = true;
  /// The last world to go on, or the last epoch to open.
  SharedLineup last_;
};

}  // namespace manyworld::detail::sim
