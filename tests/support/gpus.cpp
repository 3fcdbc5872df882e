// Loads the double, and skips a run on real GPUs where there are none.
#include "support/gpus.hpp"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <mutex>
#include <string_view>

#include "support/built_file.hpp"
#include "support/wait.hpp"

namespace manyworld::test {
namespace {

constexpr int exit_code_for_skipped = 77;

class RealGpus : public ::testing::Environment {
  void SetUp() override {
    if (on_double()) return;
    // NCCL would otherwise listen on the machine's outward interface.
    ::setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    if (const Result<int> count = gpu_count(); !count) {
      std::cout << "Skipped: " << count.error().cause << std::endl;
      std::_Exit(exit_code_for_skipped);
    }
  }
};

[[maybe_unused]] const auto* const real_gpus = ::testing::AddGlobalTestEnvironment(new RealGpus);

template <class Function>
Function* hook(const char* name) {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = library != nullptr ? ::dlsym(library, name) : nullptr;
  if (symbol == nullptr) give_up("the double is not loaded");
  return reinterpret_cast<Function*>(symbol);
}

std::string double_folder() {
#if defined(MANYWORLD_TEST_DOUBLE)
  return built_file(MANYWORLD_TEST_DOUBLE);
#else
  give_up("this build has no GPU support");
#endif
}

/// The library then finds it by its soname, as it finds a copy that torch has loaded.
void load(const std::string& path) {
  if (::dlopen(path.c_str(), RTLD_NOW) == nullptr) give_up(::dlerror());
}

int load_driver() {
  if (on_double()) load(double_folder() + "/libcuda.so.1");
  return gpu_count().value();
}

std::atomic<bool> nccl_is_forwarded = false;
constexpr const char* own_host_id = "test";

void forward_nccl() {
  if (nccl_is_forwarded.exchange(true)) return;
  // Adding a variable can move the environment under other threads, so it is done before any runs.
  ::setenv("NCCL_HOSTID", own_host_id, 1);
  ::setenv("LD_LIBRARY_PATH", child_library_path().c_str(), 1);
#if defined(MANYWORLD_TEST_FORWARDING_NCCL)
  load(built_file(MANYWORLD_TEST_FORWARDING_NCCL));
#endif
}

}  // namespace

bool has_gpu_support() {
#if defined(MANYWORLD_TEST_DOUBLE)
  return true;
#else
  return false;
#endif
}

bool on_double() {
  const char* choice = std::getenv("MANYWORLD_TEST_GPU");
  return choice == nullptr || std::string_view(choice) != "real";
}

int load_gpus() {
  const int gpus = load_driver();
  if (on_double()) load(double_folder() + "/libnccl.so.2");
  return gpus;
}

int load_gpus_for_local_ranks() {
  if (load_driver() > 1) return load_gpus();
  forward_nccl();
  return 1;
}

World join_as_nccl_rank(WorldManager& manager, WorldOptions options) {
  options.device = cuda(nccl_is_forwarded ? 0 : options.rank);
  if (!nccl_is_forwarded) return manager.join(options);

  // `join` reads the variable, and refuses a peer with the same GPU and the same value.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  ::setenv("NCCL_HOSTID", ("rank" + std::to_string(options.rank)).c_str(), 1);
  const std::shared_ptr<void> restore(nullptr,
                                      [](void*) { ::setenv("NCCL_HOSTID", own_host_id, 1); });
  return manager.join(options);
}

std::string child_library_path() {
  const char* variable = std::getenv("LD_LIBRARY_PATH");
  std::string inherited = variable != nullptr ? variable : "";
  if (!has_gpu_support() || !on_double()) return inherited;
  return double_folder() + (inherited.empty() ? "" : ":") + inherited;
}

void set_double(const std::string& setting, std::int64_t value) {
  hook<void(const char*, std::int64_t)>("gpu_double_set")(setting.c_str(), value);
}

std::int64_t read_double(const std::string& gauge) {
  return hook<std::int64_t(const char*)>("gpu_double_get")(gauge.c_str());
}

}  // namespace manyworld::test
