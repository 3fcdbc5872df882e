// Loads the double, and skips a run on real GPUs where there are none.
#include "support/gpus.hpp"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <string_view>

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
  if (on_double()) {
    // The library then finds them by their sonames, as it finds the copies that torch has loaded.
    for (const char* name : {"/libcuda.so.1", "/libnccl.so.2"}) {
      if (::dlopen((double_folder() + name).c_str(), RTLD_NOW) == nullptr) give_up(::dlerror());
    }
  }
  return gpu_count().value();
}

std::string double_folder() {
#if defined(MANYWORLD_TEST_DOUBLE)
  return MANYWORLD_TEST_DOUBLE;
#else
  give_up("this build has no GPU support");
#endif
}

void set_double(const std::string& setting, std::int64_t value) {
  hook<void(const char*, std::int64_t)>("gpu_double_set")(setting.c_str(), value);
}

std::int64_t read_double(const std::string& gauge) {
  return hook<std::int64_t(const char*)>("gpu_double_get")(gauge.c_str());
}

}  // namespace manyworld::test
