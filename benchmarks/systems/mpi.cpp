// Open MPI 4 or 5 as a contender: starts the ranks with mpirun, on shared memory or loopback TCP.
#include <dlfcn.h>
#include <sched.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "contender.hpp"
#include "systems/mpi_module.hpp"

namespace manyworld::bench {
namespace {

std::unique_ptr<Endpoint> connect_mpi() {
  // Open MPI's plug-ins need its symbols to be global. It is never unloaded.
  void* const module = ::dlopen(MANYWORLD_BENCH_MPI_MODULE, RTLD_NOW | RTLD_GLOBAL);
  void* const entry = module != nullptr ? ::dlsym(module, "manyworld_bench_connect_mpi") : nullptr;
  if (entry == nullptr) throw std::runtime_error(std::string("cannot load MPI: ") + ::dlerror());
  std::unique_ptr<Endpoint> endpoint;
  reinterpret_cast<decltype(&manyworld_bench_connect_mpi)>(entry)(endpoint);
  return endpoint;
}

bool ranks_share_a_core(int ranks) {
  cpu_set_t allowed;
  return ::sched_getaffinity(0, sizeof allowed, &allowed) == 0 && CPU_COUNT(&allowed) < ranks;
}

/// Settings go through the environment, where each version ignores the names of the other. Those
/// that are not set here, such as the mechanism for single copies, keep Open MPI's defaults.
double run_under_mpirun(const std::string& btl, const std::vector<std::string>& argv, int ranks) {
  // No system's ranks are bound to cores.
  std::vector<std::string> command{MANYWORLD_BENCH_MPIRUN,
                                   "--allow-run-as-root",
                                   "--host",
                                   "localhost:" + std::to_string(ranks),
                                   "-n",
                                   std::to_string(ranks),
                                   "--bind-to",
                                   "none"};
  command.insert(command.end(), argv.begin(), argv.end());
  return run_alone(command, "",
                   {{"OMPI_MCA_pml", "ob1"},
                    {"OMPI_MCA_btl", "self," + btl},
                    {"OMPI_MCA_mpi_yield_when_idle", ranks_share_a_core(ranks) ? "1" : "0"},
                    // mpirun's own channel is left alone: on one host it carries nothing, and
                    // version 5 refuses to put it on loopback.
                    {"OMPI_MCA_btl_tcp_if_include", "lo"},
                    // Otherwise hwloc looks for GPUs by connecting to X displays.
                    {"HWLOC_COMPONENTS", "-gl,-opencl"},
                    // mpirun refuses to start without a remote shell, though it uses none here.
                    {"OMPI_MCA_plm_rsh_agent", "false"},
                    {"PRTE_MCA_plm_ssh_agent", "false"}});
}

Contender mpi_over(const std::string& route, const std::string& btl) {
  return {.system = "mpi",
          .route = route,
          .connect = connect_mpi,
          .launch = [btl](const std::vector<std::string>& argv, int ranks) {
            return run_under_mpirun(btl, argv, ranks);
          }};
}

}  // namespace

// Open MPI 5 calls vader "sm", and accepts both names.
std::vector<Contender> mpi_contenders() {
  return {mpi_over("shm", "vader"), mpi_over("tcp", "tcp")};
}

}  // namespace manyworld::bench
