// Opens a vendor's library late, and reuses the copy that the process already has.
#pragma once

#include <dlfcn.h>

#include <string_view>

#include "core/text.hpp"

/// The symbol behind a function's name, which a vendor's header may map to a later version.
#define MANYWORLD_SYMBOL_NAME(function) MANYWORLD_SYMBOL_NAME_OF(function)
#define MANYWORLD_SYMBOL_NAME_OF(symbol) #symbol

/// Declares a member that points at `function` in the SharedLibrary named `library`.
#define MANYWORLD_IMPORT(member, function) \
  decltype(&::function) member =           \
      library.find<decltype(&::function)>(MANYWORLD_SYMBOL_NAME(function))

namespace manyworld::detail {

/// It is never closed, since the library's threads outlive any one user. It throws `unavailable`.
class SharedLibrary {
 public:
  SharedLibrary(const char* soname, std::string_view what)
      : soname_(soname),
        handle_(dlopen(soname, RTLD_NOW | RTLD_NOLOAD)),
        was_loaded_already_(handle_ != nullptr) {
    if (handle_ == nullptr) handle_ = dlopen(soname, RTLD_NOW | RTLD_LOCAL);
    if (handle_ == nullptr) {
      throw_error(Errc::unavailable, what, " cannot be loaded: ", printable(dlerror()));
    }
  }

  template <class Function>
  [[nodiscard]] Function find(const char* name) const {
    const auto found = find_if_present<Function>(name);
    if (found == nullptr) throw_error(Errc::unavailable, soname_, " is too old: it lacks ", name);
    return found;
  }
  /// Null if the library lacks it.
  template <class Function>
  [[nodiscard]] Function find_if_present(const char* name) const {
    return reinterpret_cast<Function>(dlsym(handle_, name));
  }

  /// Whether other code in the process had loaded it first.
  [[nodiscard]] bool was_loaded_already() const noexcept { return was_loaded_already_; }

 private:
  const char* soname_;
  void* handle_;
  bool was_loaded_already_;
};

}  // namespace manyworld::detail
