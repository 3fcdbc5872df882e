// Run: leaders, replicas and callers, and the scenarios that disturb them.
#pragma once

#include "serving/stateful/callers.hpp"
#include "serving/stateful/member.hpp"

namespace manyworld::stateful {

class Run {
 public:
  explicit Run(const Options& options);

  /// Prints its report, and throws if anything was wrong.
  void go();

 private:
  /// A place in the fleet, which one process after the other fills.
  struct Place {
    const char* model = "";
    int stage = 0;
    /// Each new process runs in the next of these.
    std::vector<const char*> modes{};
    /// It is frozen, but not killed or drained, so that its memory can be followed.
    bool survives = false;
    std::optional<Member> member{};
    std::size_t starts = 0;
    int kills = 0;
    int freezes = 0;
    int drains = 0;
    Usage warm{};
  };

  void strike_with_faults();
  void strike(Place& place, int kind);
  void upgrade();
  void replace_leaders();

  [[nodiscard]] std::shared_ptr<Pool> make_pool(const std::string& address) const;
  /// Returns the process that had the place.
  std::optional<Member> fill(Place& place);
  void await_membership(const Place& place, bool member) const;
  /// Lets the load of one of `parts` begin, and returns in the middle of it.
  void enter_part(int part, int parts);
  /// Waits for the jobs, and until nothing is left of them in any process.
  void settle(int jobs);
  void add_totals(const Pool& pool);
  void report(Duration took);
  void report_memory();

  const Options& options_;
  const int jobs_ = options_.conversations + options_.streams;
  std::mt19937_64 random_{options_.seed};
  std::string version_ = "1";
  std::vector<std::shared_ptr<Pool>> pools_;
  std::vector<Place> places_;
  std::optional<Callers> callers_;
  Callers::Tally totals_;
  Usage warm_;
};

}  // namespace manyworld::stateful
