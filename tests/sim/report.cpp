// What the simulator prints about one schedule: its trace, and the promise that it broke.
#include "report.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <csignal>
#include <cstdio>

#include "core/text.hpp"
#include "simulation.hpp"

namespace manyworld::detail::sim {
namespace {

std::string text_of(Incarnation who) {
  if (who.id == 0) return "-";
  const std::uint64_t in_world = who.id % Incarnation::per_world;
  return cat(world_name(static_cast<int>(who.id / Incarnation::per_world)),
             in_world / Incarnation::per_rank, ".", in_world % Incarnation::per_rank);
}

std::string text_of(std::initializer_list<LinePart> parts) {
  using Kind = LinePart::Kind;
  std::string text;
  for (const LinePart& part : parts) {
    if (part.kind == Kind::text) append(text, part.text);
    if (part.kind == Kind::number) append(text, part.number);
    if (part.kind == Kind::duration) append(text, Duration(part.number));
    if (part.kind == Kind::incarnation) {
      text += text_of(Incarnation{static_cast<std::uint64_t>(part.number)});
    }
  }
  return text;
}

const char* promise_name(Promise promise) {
  constexpr std::array names{"isolation",
                             "survivors carry on",
                             "every operation ends",
                             "buffers are left alone",
                             "no loss goes unseen",
                             "never wrong data",
                             "healing is automatic",
                             "bounded memory",
                             "next to no CPU when idle"};
  return names.at(static_cast<std::size_t>(promise));
}

/// Plays the seed again in a new process, with a trace. False if that did not fail too.
bool replay_with_trace(const std::string& seed) {
  std::fflush(stdout);
  const pid_t child = fork();
  if (child == 0) {
    execl("/proc/self/exe", playback.program, "--seed", seed.c_str(), "--trace", nullptr);
    _exit(0);
  }
  int status = 0;
  return child > 0 && waitpid(child, &status, 0) == child && status != 0;
}

void print_crashed_seed() {
  std::array<char, 64> line{"The simulation crashed with --seed "};
  char* end = line.data() + std::string_view(line.data()).size();
  end = std::to_chars(end, &line.back(), playback.seed).ptr;
  *end++ = '\n';
  [[maybe_unused]] const ssize_t written =
      write(STDERR_FILENO, line.data(), static_cast<std::size_t>(end - line.data()));
}

void on_fatal_signal(int signal) {
  print_crashed_seed();
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

void print_trace_line(Incarnation who, std::initializer_list<LinePart> parts) {
  const std::chrono::duration<double, std::milli> time = now() - Scheduler::start;
  std::printf("%9.3f ms  %-6s%s\n", time.count(), text_of(who).c_str(), text_of(parts).c_str());
  std::fflush(stdout);
}

void violate(Promise promise, std::initializer_list<LinePart> parts) {
  const std::string seed = std::to_string(playback.seed);
  if (playback.traced || !replay_with_trace(seed)) {
    std::printf("Seed %s breaks \"%s\": %s\nTo see it again: %s --seed %s\n", seed.c_str(),
                promise_name(promise), text_of(parts).c_str(), playback.program, seed.c_str());
  }
  std::fflush(stdout);
  _exit(1);
}

void report_seed_on_crash() {
  for (const int signal : {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV}) {
    struct sigaction before {};
    sigaction(signal, nullptr, &before);
    // A sanitizer's own handler says more.
    if (before.sa_handler == SIG_DFL) std::signal(signal, on_fatal_signal);
  }
}

// AddressSanitizer calls this before it prints a finding.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] void __asan_on_error() { print_crashed_seed(); }

}  // namespace manyworld::detail::sim
