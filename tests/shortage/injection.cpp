// Replaces the allocator and pthread_create with versions that an Injection can fail.
#include "shortage/injection.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <new>

namespace manyworld::test {
namespace {

std::atomic<bool> injecting{false};
std::atomic<Resource> short_resource{};
std::atomic<std::int64_t> requests_to_skip{0};
std::atomic<std::int64_t> failures_left{0};
std::atomic<bool> has_struck{false};
thread_local int exemptions = 0;

bool must_fail(Resource resource) {
  if (!injecting || short_resource != resource || exemptions != 0) return false;
  if (requests_to_skip.fetch_sub(1) > 0 || failures_left.fetch_sub(1) <= 0) return false;
  has_struck = true;
  errno = ENOMEM;
  return true;
}

}  // namespace

Injection::Injection(Resource resource, std::int64_t skip, std::int64_t count) {
  short_resource = resource;
  requests_to_skip = skip;
  failures_left = count;
  has_struck = false;
  injecting = true;
}

Injection::~Injection() { injecting = false; }
bool Injection::struck() { return has_struck; }

Exempt::Exempt() { ++exemptions; }
Exempt::~Exempt() { --exemptions; }

}  // namespace manyworld::test

using manyworld::test::must_fail;
using manyworld::test::Resource;

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*,readability-identifier-naming,readability-inconsistent-*)
extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                              void* (*body)(void*), void* argument) noexcept {
  static const auto real =
      reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  return must_fail(Resource::threads) ? EAGAIN : real(thread, attributes, body, argument);
}

#if defined(MANYWORLD_TEST_SANITIZED)

// A sanitizer has a malloc of its own, which must stay.
[[gnu::noinline]] void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return must_fail(Resource::memory) ? nullptr : std::malloc(bytes);
}
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}

#else

extern "C" {

void* __libc_malloc(std::size_t bytes);
void* __libc_calloc(std::size_t count, std::size_t bytes);
void* __libc_realloc(void* memory, std::size_t bytes);
void* __libc_memalign(std::size_t alignment, std::size_t bytes);

void* malloc(std::size_t bytes) noexcept {
  return must_fail(Resource::memory) ? nullptr : __libc_malloc(bytes);
}
void* calloc(std::size_t count, std::size_t bytes) noexcept {
  return must_fail(Resource::memory) ? nullptr : __libc_calloc(count, bytes);
}
void* realloc(void* memory, std::size_t bytes) noexcept {
  return must_fail(Resource::memory) ? nullptr : __libc_realloc(memory, bytes);
}
void* aligned_alloc(std::size_t alignment, std::size_t bytes) noexcept {
  return must_fail(Resource::memory) ? nullptr : __libc_memalign(alignment, bytes);
}
void* mmap(void* address, std::size_t bytes, int protection, int flags, int fd,
           off_t offset) noexcept {
  if (must_fail(Resource::memory)) return MAP_FAILED;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how the system call returns it.
  return reinterpret_cast<void*>(syscall(SYS_mmap, address, bytes, protection, flags, fd, offset));
}
}

#endif
// NOLINTEND(bugprone-reserved-identifier,cert-dcl*,readability-identifier-naming,readability-inconsistent-*)
