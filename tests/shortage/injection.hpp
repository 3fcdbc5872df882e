// Makes chosen allocations or thread starts fail, anywhere in this process.
#pragma once

#include <cstdint>

namespace manyworld::test {

enum class Resource { memory, threads };

/// While it lives, `count` requests in a row fail, after the first `skip` have succeeded. For
/// memory that covers malloc and mmap, or under a sanitizer only `new`.
class Injection {
 public:
  Injection(Resource resource, std::int64_t skip, std::int64_t count);
  Injection(const Injection&) = delete;
  Injection& operator=(const Injection&) = delete;
  ~Injection();

  /// Whether the last Injection has failed a request.
  static bool struck();
};

/// While it lives, this thread's requests are the test's own: they neither fail nor count.
class Exempt {
 public:
  Exempt();
  Exempt(const Exempt&) = delete;
  Exempt& operator=(const Exempt&) = delete;
  ~Exempt();
};

}  // namespace manyworld::test
