// Keeps a module on its own copy of a library when the program carries another.
#pragma once

#include <string_view>

namespace manyworld::detail {

/// The loader binds a module, and the libraries that it needs, to the program's symbols first.
/// libtorch exports a Gloo of another version, so the two would run on each other's objects.
///
/// This points their references to symbols of the C++ namespace `space` back at their own
/// definitions. RTLD_DEEPBIND would do that for `malloc` and all the rest as well, which breaks
/// preloaded allocators and sanitizers. It writes nothing where there is no clash.
///
/// `module` is from a `dlopen` with RTLD_NOW. Throws Exception if the two cannot be kept apart.
void bind_own_symbols(void* module, std::string_view space);

}  // namespace manyworld::detail
