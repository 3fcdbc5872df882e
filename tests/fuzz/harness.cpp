// libFuzzer's entry points, and the checks that the targets share.
#include "harness.hpp"

#include <sanitizer/allocator_interface.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

#include "core/text.hpp"

namespace manyworld::detail::fuzz {
namespace {

thread_local std::size_t allocated = 0;

void write_seeds(const std::string& directory) {
  std::size_t number = 0;
  for (const Buffer& seed : seeds()) {
    std::ofstream file(cat(directory, "/seed-", number++), std::ios::binary);
    require(static_cast<bool>(file << text_of(seed)), "the seeds can be written");
  }
}

}  // namespace

void require(bool holds, const char* invariant) {
  if (holds) return;
  std::fprintf(stderr, "BROKEN INVARIANT: %s\n", invariant);
  std::abort();
}

Buffer copy_of(ConstBytes bytes) { return {bytes.begin(), bytes.end()}; }
ConstBytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

std::string_view text_of(ConstBytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

bool harmless(std::string_view text) { return printable(text) == text; }

AllocationBound::AllocationBound(std::size_t bytes) : bound_(bytes) { allocated = 0; }
AllocationBound::~AllocationBound() { require(allocated <= bound_, "allocation is bounded"); }

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  __sanitizer_install_malloc_and_free_hooks(
      [](const volatile void*, std::size_t bytes) { allocated += bytes; },
      [](const volatile void*) {});
  if (const char* corpus = std::getenv("MANYWORLD_FUZZ_CORPUS")) write_seeds(corpus);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  test_one(std::as_bytes(std::span(data, size)));
  return 0;
}

}  // namespace manyworld::detail::fuzz
