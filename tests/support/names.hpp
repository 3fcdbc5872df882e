// Names: the test's own name service. In a program that links it, no query reaches DNS.
#pragma once

#include <string>
#include <vector>

#include "support/wait.hpp"

namespace manyworld::test {

/// While one exists, `getaddrinfo` knows the names that it was given. Otherwise it knows only
/// `localhost` and numeric addresses.
class Names {
 public:
  Names();
  Names(const Names&) = delete;
  Names& operator=(const Names&) = delete;
  ~Names();

  /// Makes `name` resolve to these numeric addresses, in order.
  void set(const std::string& name, std::vector<std::string> addresses);
  /// Makes look-ups of `name` wait at `latch`.
  void hold(const std::string& name, const Latch& latch);
  /// How often `name` has been looked up.
  [[nodiscard]] int lookups(const std::string& name) const;

  struct Table;

 private:
  Table& table_;
};

}  // namespace manyworld::test
