// What shared memory alone costs: a ring of 1 MiB each way, in chunks, with a spin and then a
// futex.
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <string>

#include "case.hpp"
#include "process/descriptor.hpp"
#include "systems/bare.hpp"

namespace manyworld::bench {
namespace {

/// A count of bytes that one process raises and the other waits on. It wraps around.
class RingPosition {
 public:
  void publish(std::uint32_t value) {
    value_.store(value);
    // Only the sleeper clears this, since a wake can come before the sleep that it is meant for.
    if (sleeping_.load()) futex(FUTEX_WAKE, 1);
  }

  /// Returns the value once it is no longer `old`.
  std::uint32_t wait_past(std::uint32_t old) {
    if (!spin_past(old)) {
      sleeping_.store(true);
      while (value_.load() == old) futex(FUTEX_WAIT, old);
      sleeping_.store(false);
    }
    return value_.load(std::memory_order_acquire);
  }

 private:
  static constexpr auto spin_time = std::chrono::microseconds(20);
  static constexpr int looks_per_clock_reading = 64;
  /// Two cache lines, since they are prefetched in pairs.
  static constexpr std::size_t apart = 128;

  [[nodiscard]] bool spin_past(std::uint32_t old) const {
    if (look_past(old)) return true;
    for (const Clock::time_point end = Clock::now() + spin_time; Clock::now() < end;) {
      if (look_past(old)) return true;
    }
    return false;
  }

  [[nodiscard]] bool look_past(std::uint32_t old) const {
    for (int look = 0; look < looks_per_clock_reading; ++look) {
      if (value_.load(std::memory_order_relaxed) != old) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
    return false;
  }

  void futex(int operation, std::uint32_t argument) {
    ::syscall(SYS_futex, &value_, operation, argument, nullptr, nullptr, 0);
  }

  alignas(apart) std::atomic<std::uint32_t> value_;
  alignas(apart) std::atomic<bool> sleeping_;
};

class RingStream {
 public:
  RingStream() {
    const tools::Descriptor own(::memfd_create("bare ring", MFD_CLOEXEC));
    if (!own.is_open() || ::ftruncate(own.get(), sizeof(Ring)) != 0) {
      tools::fail(errno, "cannot create a ring");
    }
    const std::string path =
        exchange("/proc/" + std::to_string(::getpid()) + "/fd/" + std::to_string(own.get()));
    const tools::Descriptor other(::open(path.c_str(), O_RDWR | O_CLOEXEC));
    if (!other.is_open()) tools::fail(errno, "cannot open " + path);
    out_ = map(own);
    in_ = map(other);
    exchange();  // The other rank has opened `own`.
  }

  void write(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      if (written_ - known_read_ == ring_bytes) known_read_ = out_->read.wait_past(known_read_);
      const std::uint32_t size =
          step(written_, ring_bytes - (written_ - known_read_), bytes.size());
      std::memcpy(&out_->data[written_ % ring_bytes], bytes.data(), size);
      out_->written.publish(written_ += size);
      bytes = bytes.subspan(size);
    }
  }

  void read(std::span<std::byte> bytes) {
    while (!bytes.empty()) {
      if (read_ == known_written_) known_written_ = in_->written.wait_past(known_written_);
      const std::uint32_t size = step(read_, known_written_ - read_, bytes.size());
      std::memcpy(bytes.data(), &in_->data[read_ % ring_bytes], size);
      read_ += size;
      if (read_ % chunk_bytes == 0) in_->read.publish(read_);
      bytes = bytes.subspan(size);
    }
  }

 private:
  static constexpr std::uint32_t ring_bytes = mib;
  static constexpr std::uint32_t chunk_bytes = 64 * kib;

  /// All zeros is an empty ring.
  struct Ring {
    RingPosition written;
    RingPosition read;
    std::array<std::byte, ring_bytes> data;
  };
  struct Unmap {
    void operator()(Ring* ring) const { ::munmap(ring, sizeof(Ring)); }
  };
  using Mapping = std::unique_ptr<Ring, Unmap>;

  static Mapping map(const tools::Descriptor& file) {
    void* const memory = ::mmap(nullptr, sizeof(Ring), PROT_READ | PROT_WRITE,
                                MAP_SHARED | MAP_POPULATE, file.get(), 0);
    if (memory == MAP_FAILED) tools::fail(errno, "cannot map a ring");
    return Mapping(static_cast<Ring*>(memory));
  }

  /// How much to copy at `position`: never past the end of a chunk, and so never past the ring's.
  static std::uint32_t step(std::uint32_t position, std::uint32_t available, std::size_t wanted) {
    const std::uint32_t limit = std::min(available, chunk_bytes - position % chunk_bytes);
    return static_cast<std::uint32_t>(std::min<std::size_t>(limit, wanted));
  }

  Mapping out_;
  Mapping in_;
  std::uint32_t written_ = 0;
  std::uint32_t read_ = 0;
  /// The other rank's positions, as last seen.
  std::uint32_t known_read_ = 0;
  std::uint32_t known_written_ = 0;
};

}  // namespace

Contender bare_ring_contender() {
  return {.system = "bare", .route = "shm", .connect = [] {
            return std::make_unique<BareEndpoint<RingStream>>();
          }};
}

}  // namespace manyworld::bench
