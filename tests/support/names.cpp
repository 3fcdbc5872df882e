// Replaces getaddrinfo for the whole program, and answers from the table of Names.
#include "support/names.hpp"

#include <dlfcn.h>
#include <netdb.h>

#include <map>
#include <mutex>
#include <optional>
#include <utility>

namespace manyworld::test {

struct Names::Table {
  struct Entry {
    std::vector<std::string> addresses;
    std::optional<Latch> latch;
    int lookups = 0;
  };

  std::mutex mutex;
  std::map<std::string, Entry> entries;
};

namespace {

Names::Table& the_table() {
  // Never destroyed, since a detached worker may still be resolving when the program exits.
  static auto* const table = new Names::Table;
  return *table;
}

/// The numeric addresses for `name`. An unknown name stands for itself, in case it is numeric.
std::vector<std::string> look_up(const std::string& name) {
  Names::Table::Entry entry;
  {
    const std::lock_guard lock(the_table().mutex);
    ++the_table().entries[name].lookups;
    entry = the_table().entries[name];
  }
  if (entry.latch) entry.latch->pass();
  if (!entry.addresses.empty()) return entry.addresses;
  return {name == "localhost" ? "127.0.0.1" : name};
}

int resolve(const char* name, const char* service, const addrinfo* hints, addrinfo** result) {
  static const auto system_getaddrinfo =
      reinterpret_cast<decltype(&::getaddrinfo)>(::dlsym(RTLD_NEXT, "getaddrinfo"));
  if (name == nullptr || (hints != nullptr && (hints->ai_flags & AI_NUMERICHOST) != 0)) {
    return system_getaddrinfo(name, service, hints, result);
  }
  addrinfo numeric = hints != nullptr ? *hints : addrinfo{};
  numeric.ai_flags |= AI_NUMERICHOST;
  // glibc frees a list node by node, so its answers can be chained.
  *result = nullptr;
  addrinfo** tail = result;
  for (const std::string& address : look_up(name)) {
    if (system_getaddrinfo(address.c_str(), service, &numeric, tail) != 0) *tail = nullptr;
    while (*tail != nullptr) tail = &(*tail)->ai_next;
  }
  return *result != nullptr ? 0 : EAI_NONAME;
}

}  // namespace

Names::Names() : table_(the_table()) {
  const std::lock_guard lock(table_.mutex);
  table_.entries.clear();
}

Names::~Names() {
  const std::lock_guard lock(table_.mutex);
  table_.entries.clear();
}

void Names::set(const std::string& name, std::vector<std::string> addresses) {
  const std::lock_guard lock(table_.mutex);
  table_.entries[name].addresses = std::move(addresses);
}

void Names::hold(const std::string& name, const Latch& latch) {
  const std::lock_guard lock(table_.mutex);
  table_.entries[name].latch = latch;
}

int Names::lookups(const std::string& name) const {
  const std::lock_guard lock(table_.mutex);
  return table_.entries[name].lookups;
}

}  // namespace manyworld::test

extern "C" int getaddrinfo(const char* name, const char* service, const addrinfo* req,
                           addrinfo** pai) {
  return manyworld::test::resolve(name, service, req, pai);
}
