// Asks the CUDA driver that is already loaded, so that this needs neither its header nor linking.
#include "gpu/memory_gauge.hpp"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace manyworld::tools {
namespace {

/// The types of `arguments` must be exactly those of the function's parameters.
template <class... Arguments>
void call_driver(const std::string& name, Arguments... arguments) {
  static void* const driver = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* symbol = driver != nullptr ? ::dlsym(driver, name.c_str()) : nullptr;
  if (symbol == nullptr) throw std::runtime_error("no CUDA driver with " + name + " is loaded");
  if (const int result = reinterpret_cast<int (*)(Arguments...)>(symbol)(arguments...)) {
    throw std::runtime_error(name + " failed with CUDA error " + std::to_string(result));
  }
}

}  // namespace

std::size_t gpu_bytes_in_use(Device device) {
  int handle = 0;
  void* context = nullptr;
  std::size_t free_bytes = 0;
  std::size_t total_bytes = 0;
  call_driver("cuDeviceGet", &handle, int{device.index});
  // Manyworld keeps this same context for the life of the process, so nothing needs releasing.
  call_driver("cuDevicePrimaryCtxRetain", &context, handle);
  call_driver("cuCtxPushCurrent_v2", context);
  call_driver("cuMemGetInfo_v2", &free_bytes, &total_bytes);
  call_driver("cuCtxPopCurrent_v2", &context);
  return total_bytes - free_bytes;
}

}  // namespace manyworld::tools
