// How bytes are copied into and out of a ring, which another core is working on.
#include "link/ring_copy.hpp"

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace manyworld::detail {

#if defined(__x86_64__)
namespace {

constexpr std::size_t line_bytes = 64;
constexpr std::size_t least_vector_copy = 8 * line_bytes;

template <Stores Kind>
[[gnu::target("avx2")]] void copy_by_vectors(std::byte* to, const std::byte* from,
                                             std::size_t size) noexcept {
  std::size_t done = -reinterpret_cast<std::uintptr_t>(to) % line_bytes;
  std::memcpy(to, from, done);
  for (; size - done >= line_bytes; done += line_bytes) {
    auto* target = reinterpret_cast<__m256i*>(to + done);
    const auto* source = reinterpret_cast<const __m256i_u*>(from + done);
    for (int half = 0; half < 2; ++half) {
      const __m256i value = _mm256_loadu_si256(source + half);
      if constexpr (Kind == Stores::streaming) {
        _mm256_stream_si256(target + half, value);
      } else {
        _mm256_store_si256(target + half, value);
      }
    }
  }
  std::memcpy(to + done, from + done, size - done);
  if constexpr (Kind == Stores::streaming) _mm_sfence();
}

}  // namespace
#endif

void copy_lines(std::byte* to, const std::byte* from, std::size_t size,
                [[maybe_unused]] Stores stores) noexcept {
#if defined(__x86_64__)
  if (size >= least_vector_copy && __builtin_cpu_supports("avx2")) {
    if (stores == Stores::streaming) return copy_by_vectors<Stores::streaming>(to, from, size);
    return copy_by_vectors<Stores::cached>(to, from, size);
  }
#endif
  std::memcpy(to, from, size);
}

}  // namespace manyworld::detail
