// Lists every case and contender, in the order of the report.
#pragma once

#include <algorithm>
#include <iterator>
#include <string>
#include <vector>

#include "case.hpp"
#include "contender.hpp"

namespace manyworld::bench {

inline std::vector<Case> all_cases(bool gpu) {
  if (gpu) {
    return {gpu_latency_case(), gpu_throughput_case(),  gpu_rate_case(),         all_reduce_case(),
            gpu_crash_case(),   gpu_crash_pause_case(), gpu_freeze_pause_case(), gpu_rejoin_case()};
  }
  return {latency_case(),
          rate_case(),
          all_reduce_case(),
          crash_case(),
          freeze_case(),
          rejoin_case(),
          large_crash_case(),
          shrink_case(),
          serving_overhead_case(),
          serving_kill_case(),
          serving_scale_case(),
          serving_small_copy_case(),
          serving_large_copy_case(),
          receive_case(),
          churn_case(),
          bulk_case(),
          sparse_case(),
          oversubscribed_case(),
          network_case(),
          behind_bulk_case(),
          worlds_case()};
}

inline std::vector<Contender> all_contenders(bool gpu) {
  std::vector<Contender> contenders = manyworld_contenders(gpu);
#ifdef MANYWORLD_BENCH_GLOO
  if (!gpu) contenders.push_back(gloo_contender());
#endif
#ifdef MANYWORLD_BENCH_MPIRUN
  if (!gpu) std::ranges::copy(mpi_contenders(), std::back_inserter(contenders));
#endif
  if (!gpu) {
    contenders.insert(contenders.end(), {bare_ring_contender(), bare_socket_contender(),
                                         bare_tls_contender(), bare_link_contender()});
  }
#ifdef MANYWORLD_BENCH_NCCL
  if (gpu) contenders.push_back(nccl_contender());
#endif
  return contenders;
}

/// The systems that the table gives ratios to.
inline std::vector<std::string> compared_systems(bool gpu) {
  if (gpu) return {"nccl"};
  return {"gloo", "mpi", "bare"};
}

}  // namespace manyworld::bench
