// A heap that is exhausted in the middle of a call. It replaces operator new, and so is a program
// of its own.
#include <cstdlib>
#include <new>

#include "support/fixture.hpp"

namespace {

/// The next allocation of at least this size on this thread fails.
thread_local std::size_t refused_bytes = SIZE_MAX;

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  if (bytes >= refused_bytes) {
    refused_bytes = SIZE_MAX;
    throw std::bad_alloc();
  }
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace manyworld::test {
namespace {

using NoMemory = WorldTest;

TEST_F(NoMemory, ASendThatCannotBeCopiedToItsBatchFails) {
  WorldOptions on_tcp = options();
  on_tcp.backend = Backend::tcp;
  const auto [host, member] = form_pair(on_tcp);
  finish(member.send(numbered(0), 0));
  const Tensor tensor = numbered(1, 2 * kib);

  refused_bytes = tensor.nbytes();
  Work<void> send = member.send(tensor, 0);
  ASSERT_EQ(std::exchange(refused_bytes, SIZE_MAX), SIZE_MAX) << "nothing was allocated";
  EXPECT_TRUE(is(failure(send), Errc::resource_exhausted));
}

}  // namespace
}  // namespace manyworld::test
