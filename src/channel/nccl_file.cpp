// Which file NCCL is loaded from.
#include "channel/nccl_file.hpp"

#include <dlfcn.h>

#include "core/environment.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

constexpr const char* nccl_soname = "libnccl.so.2";

std::string& preferred_nccl_file() {
  static std::string path = nccl_soname;
  return path;
}

void* handle_if_loaded(const char* file) { return dlopen(file, RTLD_NOW | RTLD_NOLOAD); }

}  // namespace

void prefer_nccl_file(std::string path) { preferred_nccl_file() = std::move(path); }

std::string choose_nccl_file() {
  const void* loaded = handle_if_loaded(nccl_soname);
  std::string named = variable("MANYWORLD_NCCL_LIBRARY");
  if (named.empty()) return loaded != nullptr ? nccl_soname : preferred_nccl_file();
  // A second copy's calls of its own public functions could end up in the first.
  if (loaded != nullptr && handle_if_loaded(named.c_str()) != loaded) {
    throw_error(Errc::unavailable, "MANYWORLD_NCCL_LIBRARY is ", quoted(named),
                ", but other code, such as torch, has loaded another NCCL; unset it, or put that "
                "file in LD_PRELOAD");
  }
  return named;
}

}  // namespace manyworld::detail
