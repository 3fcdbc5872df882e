// What the probes share. A probe fails only if its experiment could not be made, or if it finds
// something that Manyworld cannot live with.
#pragma once

#include <functional>
#include <future>
#include <string>

#include "gpu/suite.hpp"

/// A function of the NCCL that is loaded.
#define NCCL_FUNCTION(name) reinterpret_cast<decltype(&(name))>(nccl_symbol(#name))

namespace manyworld::test {

using Probe = GpuTest;
using ProbeClock = std::chrono::steady_clock;

void* nccl_symbol(const char* name);

/// Prints one finding.
void found(const std::string& subject, const std::string& finding);
std::string in_microseconds(Duration duration);

/// A call that takes this long while a kernel runs is taken to wait for it.
Duration blocked_after();

/// Makes a call on a thread of its own, with GPU 0 current, and times it.
class TimedCall {
 public:
  /// Returns once the thread is about to call.
  explicit TimedCall(std::function<void()> call);

  /// How long the call took, or "waits" if it has not returned within `blocked_after`.
  [[nodiscard]] std::string finding() const;
  /// Waits for the call, and throws if it failed.
  Duration finish() const { return took_.get(); }

 private:
  std::shared_future<Duration> took_;
};

/// A stream on GPU 0 that waits for no other.
class ProbeStream {
 public:
  ProbeStream();
  ProbeStream(const ProbeStream&) = delete;
  ProbeStream& operator=(const ProbeStream&) = delete;
  ~ProbeStream();

  [[nodiscard]] CUstream get() const { return stream_; }

 private:
  CUstream stream_ = nullptr;
};

}  // namespace manyworld::test
