// Lists every case and contender, in the order of the report.
#pragma once

#include <vector>

#include "case.hpp"
#include "contender.hpp"

namespace manyworld::bench {

inline std::vector<Case> all_cases() {
  return {latency_case(), rate_case(), crash_case(), freeze_case(), rejoin_case()};
}

inline std::vector<Contender> all_contenders() {
  std::vector<Contender> contenders = manyworld_contenders();
#ifdef MANYWORLD_BENCH_GLOO
  contenders.push_back(gloo_contender());
#endif
  return contenders;
}

}  // namespace manyworld::bench
