// The driver's entry points for initialisation, errors, devices and contexts.
#include <pthread.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <sstream>

#include "context.hpp"

namespace gpu_double {
namespace {

struct Devices {
  std::atomic<bool> initialised{false};
  std::atomic<bool> forked{false};
  /// Fixed once `initialised` is set.
  std::deque<Context> contexts;
};

Devices& devices() { return immortal<Devices>(); }

std::vector<Context*>& stack() { return per_thread<std::vector<Context*>>(); }

/// The machine's numbers of the devices that CUDA_VISIBLE_DEVICES leaves to this process.
std::vector<int> visible_devices() {
  std::vector<int> all(static_cast<std::size_t>(setting(Setting::devices)));
  std::iota(all.begin(), all.end(), 0);
  const char* text = std::getenv("CUDA_VISIBLE_DEVICES");
  if (text == nullptr) return all;
  std::vector<int> visible;
  std::istringstream list(text);
  for (int index = 0; list >> index && std::ranges::count(all, index) > 0; list.ignore()) {
    visible.push_back(index);
  }
  return visible;
}

CUresult check_device(CUdevice device) {
  if (!initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  return find_device(device) != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

struct ErrorText {
  CUresult code;
  const char* name;
  const char* text;
};

constexpr std::array<ErrorText, 16> error_texts{{
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    {CUDA_ERROR_INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {CUDA_ERROR_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {CUDA_ERROR_NOT_INITIALIZED, "CUDA_ERROR_NOT_INITIALIZED", "initialization error"},
    {CUDA_ERROR_NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
    {CUDA_ERROR_INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"},
    {CUDA_ERROR_INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"},
    {CUDA_ERROR_OPERATING_SYSTEM, "CUDA_ERROR_OPERATING_SYSTEM", "OS call failed"},
    {CUDA_ERROR_INVALID_HANDLE, "CUDA_ERROR_INVALID_HANDLE", "invalid resource handle"},
    {CUDA_ERROR_NOT_FOUND, "CUDA_ERROR_NOT_FOUND", "named symbol not found"},
    {CUDA_ERROR_NOT_READY, "CUDA_ERROR_NOT_READY", "device not ready"},
    {CUDA_ERROR_NOT_SUPPORTED, "CUDA_ERROR_NOT_SUPPORTED", "operation not supported"},
    {CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
     "operation not permitted when stream is capturing"},
    {CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
     "operation would make the legacy stream depend on a capturing blocking stream"},
    {CUDA_ERROR_UNKNOWN, "CUDA_ERROR_UNKNOWN", "unknown error"},
    {CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
     "system has unsupported display driver / cuda driver combination"},
}};

CUresult describe(CUresult code, const char* ErrorText::*field, const char** out) {
  const auto* found = std::ranges::find(error_texts, code, &ErrorText::code);
  *out = found != error_texts.end() ? found->*field : nullptr;
  return *out != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

bool initialised() { return devices().initialised && !devices().forked; }

Context* find_device(int ordinal) {
  const auto index = static_cast<std::size_t>(ordinal);
  return initialised() && index < devices().contexts.size() ? &devices().contexts[index] : nullptr;
}

Context* current_context() { return stack().empty() ? nullptr : stack().back(); }

CUresult check_context() {
  if (!initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  return current_context() != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

bool can_access(const Context& from, int physical) {
  return from.physical == physical || setting(Setting::peer_access) != 0;
}

}  // namespace gpu_double

using namespace gpu_double;

CUresult cuInit(unsigned int flags) {
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  if (devices().forked) return CUDA_ERROR_NOT_INITIALIZED;
  if (const auto error = setting(Setting::init_error)) return static_cast<CUresult>(error);
  const Lock lock = lock_driver();
  if (initialised()) return CUDA_SUCCESS;
  for (const int physical : visible_devices()) {
    Context& context = devices().contexts.emplace_back();
    context.ordinal = static_cast<int>(devices().contexts.size()) - 1;
    context.physical = physical;
    context.legacy_stream = context.make_stream(true);
  }
  if (devices().contexts.empty()) return CUDA_ERROR_NO_DEVICE;
  ::pthread_atfork(nullptr, nullptr, [] { devices().forked = true; });
  devices().initialised = true;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult code, const char** name) {
  return describe(code, &ErrorText::name, name);
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  return describe(code, &ErrorText::text, text);
}

CUresult cuDeviceGetCount(int* count) {
  if (!initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  *count = static_cast<int>(devices().contexts.size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (const CUresult error = check_device(ordinal)) return error;
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  if (const CUresult error = check_device(device)) return error;
  std::snprintf(name, static_cast<std::size_t>(size), "GPU test double");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  if (const CUresult error = check_device(device)) return error;
  // Real ones hold any bytes, so this one has a zero and a high byte before the part that differs.
  std::memcpy(uuid->bytes, "\xf0\0gpu-double-id-", sizeof(uuid->bytes));
  uuid->bytes[15] = static_cast<char>(find_device(device)->physical);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* text, int size, CUdevice device) {
  if (const CUresult error = check_device(device)) return error;
  const auto card = find_device(device)->physical / setting(Setting::slices_per_card);
  std::snprintf(text, static_cast<std::size_t>(size), "0000:%02X:00.0",
                static_cast<unsigned>(card));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (const CUresult error = check_device(device)) return error;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      *value = setting(Setting::shareable_memory) != 0 ? 1 : 0;
      return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      *value = setting(Setting::memory_pools) != 0 ? 1 : 0;
      return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH:
      *value = INT32_MAX;
      return CUDA_SUCCESS;
    default:
      violation("device attribute " + std::to_string(attribute) + " is not modelled");
  }
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  if (const CUresult error = check_device(device)) return error;
  if (const CUresult error = check_device(peer)) return error;
  // A device is not its own peer.
  *can = device != peer && setting(Setting::peer_access) != 0 ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  if (const CUresult error = check_device(device)) return error;
  *context = reinterpret_cast<CUcontext>(find_device(device));
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (!initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  if (context == nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (stack().size() == 64) violation("contexts are pushed and never popped");
  stack().push_back(reinterpret_cast<Context*>(context));
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (const CUresult error = check_context()) return error;
  if (context != nullptr) *context = reinterpret_cast<CUcontext>(current_context());
  stack().pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (!initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  if (!stack().empty()) stack().pop_back();
  return context != nullptr ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  if (!initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  *context = reinterpret_cast<CUcontext>(current_context());
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  if (const CUresult error = check_context()) return error;
  *device = current_context()->ordinal;
  return CUDA_SUCCESS;
}
