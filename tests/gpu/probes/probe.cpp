// Implements what the probes share.
#include "gpu/probes/probe.hpp"

#include <dlfcn.h>

#include <iostream>
#include <utility>

namespace manyworld::test {

void* nccl_symbol(const char* name) {
  void* library = ::dlopen("libnccl.so.2", RTLD_NOW);
  void* symbol = library != nullptr ? ::dlsym(library, name) : nullptr;
  if (symbol == nullptr) give_up(::dlerror());
  return symbol;
}

void found(const std::string& subject, const std::string& finding) {
  std::cout << "Found: " << subject << ": " << finding << std::endl;
}

std::string in_microseconds(Duration duration) { return std::to_string(duration / 1us) + " us"; }

Duration blocked_after() { return on_double() ? moment : 200ms; }

TimedCall::TimedCall(std::function<void()> call) {
  std::promise<void> starting;
  const std::future<void> started = starting.get_future();
  took_ =
      std::async(std::launch::async,
                 [call = std::move(call), starting = std::move(starting)]() mutable -> Duration {
                   const OnGpu current;
                   starting.set_value();
                   const ProbeClock::time_point start = ProbeClock::now();
                   call();
                   return ProbeClock::now() - start;
                 });
  started.wait_for(patience);
}

std::string TimedCall::finding() const {
  const bool returned = took_.wait_for(blocked_after()) == std::future_status::ready;
  return returned ? in_microseconds(took_.get()) : "waits";
}

ProbeStream::ProbeStream() {
  const OnGpu current;
  CALL_CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
}

ProbeStream::~ProbeStream() {
  const OnGpu current;
  CALL_CUDA(cuStreamSynchronize, stream_);
  CALL_CUDA(cuStreamDestroy, stream_);
}

}  // namespace manyworld::test
