// Loads a channel's module on first use.
#include "channel/module.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <mutex>

#include "channel/own_symbols.hpp"
#include "core/process.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

/// Made absolute as the library loads, before the program can change its directory.
const std::string& library_folder() {
  static const std::string* const folder = [] {
    Dl_info info{};
    dladdr(reinterpret_cast<const void*>(&library_folder), &info);
    const std::unique_ptr<char, void (*)(void*)> real(
        realpath(info.dli_fname != nullptr ? info.dli_fname : "", nullptr), std::free);
    const std::string_view path = real ? real.get() : "./";
    return new std::string(path.substr(0, path.rfind('/')));
  }();
  return *folder;
}
[[maybe_unused]] const std::string& folder_at_load = library_folder();

/// A module has the name of its library's namespace.
void bind_once(void* library, std::string_view name) {
  struct Bound {
    std::mutex mutex;
    void* library = nullptr;
  };
  Bound& last = per_process<Bound>();
  const std::lock_guard lock(last.mutex);
  if (library != last.library) bind_own_symbols(library, name);
  last.library = library;
}

}  // namespace

const ChannelModule& load_channel_module(std::string_view name) {
  const char* chosen = secure_getenv("MANYWORLD_MODULE_PATH");
  const std::string folder =
      chosen != nullptr && *chosen != '\0' ? chosen : library_folder() + "/manyworld";
  const std::string path = cat(folder, "/libmanyworld_", name, ".so");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const void* symbol = library != nullptr ? dlsym(library, "manyworld_channel_module") : nullptr;
  if (symbol == nullptr) {
    const char* why = dlerror();
    throw_error(Errc::unavailable, "the ", name,
                " backend cannot be loaded: ", printable(why != nullptr ? why : path), "; install ",
                name, " and build Manyworld with it, or choose the backend auto");
  }
  bind_once(library, name);
  const auto& module = *static_cast<const ChannelModule*>(symbol);
  if (module.version != ChannelModule::current_version) {
    throw_error(Errc::unavailable, quoted(path), " belongs to another release of Manyworld");
  }
  return module;
}

}  // namespace manyworld::detail
