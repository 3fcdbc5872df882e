// The leader and the senders of `multi_world --chaos`.
#include "chaos_demo.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <iomanip>
#include <sstream>

#include "chaos/memory_floors.hpp"
#include "chaos/summary.hpp"
#include "common/launcher.hpp"
#include "common/line_printer.hpp"
#include "common/output.hpp"
#include "gpu/memory_gauge.hpp"
#include "process/interrupts.hpp"

namespace demo {
namespace {

using namespace std::chrono_literals;
using mw::tools::ends_a_session;
using mw::tools::Fault;
using mw::tools::FaultKind;
using mw::tools::format_duration;
using mw::tools::StreamChecker;
using Clock = std::chrono::steady_clock;
using Phase = StreamChecker::Phase;

bool on_gpu(const Options& options) { return options.device.type != mw::DeviceType::cpu; }

/// On a GPU a world's buffers are held to a few tensors, so that they cannot hide a leak.
constexpr std::size_t pooled_tensors = 16;
constexpr std::size_t prefetched_tensors = 4;

/// How much GPU memory may grow: those buffers, rounded up as the pool does, and room for
/// communicators that are being aborted.
std::size_t gpu_memory_allowance(const Options& options) {
  const std::size_t per_world = (pooled_tensors + 2 * prefetched_tensors) * options.bytes;
  return static_cast<std::size_t>(options.size - 1) * per_world + (std::size_t{64} << 20U);
}

mw::WorldOptions leader_world_options(const Options& options, int sender) {
  mw::WorldOptions world = world_options(options, world_name(sender), 0, 2);
  if (on_gpu(options)) {
    world.pool_limit = pooled_tensors * options.bytes;
    world.prefetch_limit = prefetched_tensors * options.bytes;
  }
  return world;
}

/// Streams until the leader sends anything, which asks for the last message.
mw::Result<void> stream_to(const mw::Peer& leader, int rank, const Options& options) {
  mw::Work<mw::Message> stop = leader.recv();
  mw::Tensor gpu_buffer;
  if (on_gpu(options)) {
    gpu_buffer =
        mw::Tensor::empty({static_cast<std::int64_t>(options.bytes)}, mw::uint8, options.device);
  }
  for (mw::tools::Stamp stamp{.stream = static_cast<std::uint64_t>(rank)};; ++stamp.sequence) {
    const mw::tools::Payload payload = make_payload(stamp, options.bytes);
    if (gpu_buffer.defined()) gpu_buffer.copy_from(payload.tensor);
    const mw::Tensor& tensor = gpu_buffer.defined() ? gpu_buffer : payload.tensor;
    mw::Result<void> sent = leader.send(tensor, {.metadata = payload.metadata}).wait();
    if (!sent || stamp.last) return sent;
    stamp.last = stop.wait_for(options.interval);
  }
}

int run_sender(int rank, const Options& options) {
  mw::WorldManager manager;
  const mw::World world = manager.join(world_options(options, world_name(rank), 1, 2));
  for (;;) {
    world.wait_ready().wait().value();
    const mw::Peer leader = world.peer(0);
    if (!leader) continue;
    const mw::Result<void> streamed = stream_to(leader, rank, options);
    if (streamed) return EXIT_SUCCESS;
    if (!ends_a_session(streamed.error())) streamed.value();
  }
}

std::string format_bytes(std::size_t bytes) {
  for (const auto& [shift, unit] : {std::pair{30U, " GiB"}, {20U, " MiB"}, {10U, " KiB"}}) {
    if (bytes % (std::size_t{1} << shift) == 0) return std::to_string(bytes >> shift) + unit;
  }
  return std::to_string(bytes) + " B";
}

std::string format_mib(std::size_t bytes) { return std::to_string(bytes >> 20U) + " MiB"; }

/// The cause without the library's "rank 1 lost: ". Every sender is rank 1 of its world, but the
/// demo's lines call the sender of worldN rank N.
std::string reason_in(const mw::Error& error) {
  constexpr std::string_view prefix = "rank 1 lost: ";
  return error.cause.substr(error.cause.starts_with(prefix) ? prefix.size() : 0);
}

mw::ManagerOptions leader_options() {
  // The leader prints each loss itself, so the library's warning would only repeat it.
  if (::secure_getenv("MANYWORLD_LOG") != nullptr) return {};
  return {.log_level = mw::LogLevel::error};
}

/// One thread receives, injects the faults and checks the messages, so all times share one clock.
class Leader {
 public:
  explicit Leader(const Options& options)
      : options_(options),
        printer_(options),
        manager_(leader_options()),
        timeline_(0, options.size, Clock::now(), std::nullopt) {
    timeline_.started(0, ::getpid(), Clock::now());
    for (int rank = 1; rank < options.size; ++rank) {
      senders_.push_back(
          {.world = manager_.join(leader_world_options(options, rank)),
           .checker = StreamChecker(world_name(rank), static_cast<std::uint64_t>(rank),
                                    options.interval)});
    }
    timeout_ = sender(1).world.status().timeout;
    // Time for a watchdog, for a start on a busy machine, and for a payload at 50 MB/s.
    patience_ = 2 * timeout_ + 4s + 20ns * static_cast<std::int64_t>(options.bytes);
    if (on_gpu(options)) patience_ += 20s;  // A new process loads CUDA and NCCL.
  }

  int run() {
    const mw::Duration duration = options_.duration.value_or(0s);
    if (start_senders()) {
      const mw::tools::Schedule schedule =
          options_.faults
              ? mw::tools::random_faults(*options_.faults, options_.size - 1, options_.seed)
              : mw::tools::kill_then_freeze(1, 2, duration);
      for (const Fault& fault : schedule) {
        // A later random fault might pick the rank that is still down.
        if (!inject(fault) && options_.faults) break;
      }
      receive_until(start_ + duration);
    }
    end_streams();
    return report();
  }

 private:
  struct Sender {
    mw::World world;
    StreamChecker checker;
    std::optional<mw::tools::Child> process{};
    std::uint64_t messages_shown = 0;
  };

  Sender& sender(int rank) { return senders_.at(static_cast<std::size_t>(rank - 1)); }

  [[nodiscard]] bool any_is(Phase phase) const {
    return std::ranges::any_of(senders_,
                               [phase](const Sender& one) { return one.checker.phase() == phase; });
  }

  void start(int rank) {
    const Clock::time_point now = Clock::now();
    mw::tools::Child process = start_rank(options_, rank, {"--chaos-sender", std::to_string(rank)});
    timeline_.started(rank, process.pid(), now);
    sender(rank).process = std::move(process);
  }

  bool start_senders() {
    print_line("A leader receives checksummed tensors of " + format_bytes(options_.bytes) +
               " from " + std::to_string(senders_.size()) +
               " senders, each in a world of its own.");
    const std::string plan = options_.faults
                                 ? "Senders will be killed or frozen at random: --faults " +
                                       std::to_string(*options_.faults) + " --seed " +
                                       std::to_string(options_.seed)
                                 : "One sender will be killed and another frozen";
    print_line(plan + ". The watchdog's timeout is " + format_duration(timeout_) + ".");
    print_line("");
    print_line("PID for rank 0 is " + std::to_string(::getpid()));
    for (int rank = 1; rank < options_.size; ++rank) {
      start(rank);
      // One at a time, so that many processes starting at once are not taken for a pause.
      if (!await(rank, Phase::healthy)) return false;
    }
    start_ = Clock::now();
    next_progress_ = start_ + 1s;
    const mw::PeerStatus peer = sender(1).world.status().peers.front();
    const mw::Route route = peer.gpu_route.value_or(peer.route);
    sample_gpu_memory();
    print_with_time("All worlds are streaming, by " + std::string(to_string(route)));
    return true;
  }

  /// Returns whether the rank healed.
  bool inject(const Fault& fault) {
    Sender& victim = sender(fault.rank);
    const std::string name = "rank " + std::to_string(fault.rank);
    const bool kill = fault.kind == FaultKind::kill;

    receive_until(std::max(start_ + fault.inject_at, Clock::now() + fault.quiet_before));
    print_with_time(kill ? "Killing " + name + " with SIGKILL"
                         : "Freezing " + name + " with SIGSTOP");
    const Clock::time_point injected_at = Clock::now();
    timeline_.fault_injected(fault.rank, fault.kind, injected_at);
    victim.checker.fault_injected(injected_at);
    // An NCCL kernel that waits for a frozen peer can hold up the GPU until the watchdog fires.
    if (!kill && on_gpu(options_)) {
      for (Sender& one : senders_) one.checker.excuse(injected_at, injected_at + timeout_);
    }
    if (victim.process) victim.process->signal(signal_of(fault.kind));
    await(fault.rank, Phase::down);

    receive_until(std::max(start_ + fault.restart_at, Clock::now() + fault.restart_delay));
    print_with_time(kill ? "Restarting " + name
                         : "Killing the frozen " + name + " and restarting it");
    reap(fault.rank);
    start(fault.rank);
    await(fault.rank, Phase::healthy);
    timeline_.update_outcomes(Clock::now());
    const std::optional<mw::Duration> healed = timeline_.incidents().back().time_to_heal();
    if (!healed) return false;
    print_with_time("Healed after " + format_duration(*healed) +
                    ", the start of the process included");
    sample_gpu_memory();
    return true;
  }

  /// The driver can take long to release a process's GPU, and the other worlds must not wait.
  void reap(int rank) {
    Sender& victim = sender(rank);
    if (!victim.process) return;
    victim.process->signal(SIGKILL);
    receive_until(Clock::now() + patience_,
                  [&] { return victim.process->wait_for(0s).has_value(); });
    timeline_.ended(rank, victim.process->kill(), /*comes_back=*/true, Clock::now());
    victim.process.reset();
  }

  /// Call it only while every sender is up, since the figure includes the senders on this GPU.
  void sample_gpu_memory() {
    if (on_gpu(options_)) gpu_memory_.push_back(mw::tools::gpu_bytes_in_use(options_.device));
  }

  void end_streams() {
    next_progress_ = Clock::time_point::max();
    for (const Sender& one : senders_) {
      if (const mw::Peer peer = one.world.peer(1)) peer.send({}).detach();
    }
    receive_until(Clock::now() + patience_, [this] { return !any_is(Phase::healthy); });
    for (Sender& one : senders_) one.checker.close(Clock::now());
    timeline_.close(Clock::now());
    // A sender that is still frozen cannot take its last message, so `close` may fail.
    static_cast<void>(manager_.close(5s));
  }

  int report() {
    std::vector<mw::tools::StreamTotals> streams;
    streams.reserve(senders_.size());
    for (const Sender& one : senders_) streams.push_back(one.checker.totals());
    print_line("");
    for (const std::string& line : format_stream_table(streams, timeline_)) print_line(line);
    print_line("");
    std::vector<std::string> failures = find_stream_failures(streams, timeline_, timeout_);
    if (!gpu_memory_.empty()) report_gpu(streams, failures);
    for (const std::string& failure : failures) print_line("FAILED: " + failure);
    if (!failures.empty()) return EXIT_FAILURE;
    print_line(std::string("PASSED: nothing was corrupt or missing, ") +
               (options_.faults ? "every fault" : "both senders") + " healed, " +
               (on_gpu(options_) ? "GPU memory stayed flat, " : "") +
               "and no healthy world paused for " + format_duration(timeout_ / 2) +
               (on_gpu(options_) ? " beyond a freeze's timeout." : "."));
    return EXIT_SUCCESS;
  }

  void report_gpu(const std::vector<mw::tools::StreamTotals>& streams,
                  std::vector<std::string>& failures) {
    mw::Duration stall{};
    for (const auto& totals : streams) stall = std::max(stall, totals.longest_excused_pause);
    print_line("Longest pause of a healthy world after a freeze: " + format_duration(stall) +
               ". The table leaves out the timeout that follows each freeze.");

    const mw::tools::MemoryFloors floors = mw::tools::memory_floors(gpu_memory_);
    const std::size_t allowance = gpu_memory_allowance(options_);
    print_line("Memory in use on " + to_string(options_.device) + ": " + format_mib(floors.early) +
               " early in the run and " + format_mib(floors.late) + " late in it.");
    print_line("");
    if (!floors.flat_within(allowance)) {
      failures.push_back("GPU memory grew by more than " + format_mib(allowance));
    }
  }

  bool await(int rank, Phase phase) {
    const auto reached = [&] { return sender(rank).checker.phase() == phase; };
    receive_until(Clock::now() + patience_, reached);
    if (!reached()) {
      print_with_time("Gave up waiting for rank " + std::to_string(rank) + " after " +
                      format_duration(patience_));
    }
    return reached();
  }

  void receive_until(Clock::time_point deadline, const std::function<bool()>& done = {}) {
    while (Clock::now() < deadline && !(done && done())) {
      // Wake at the deadline. Otherwise every fault would be injected just after a message.
      const auto timeout = std::clamp<mw::Duration>(deadline - Clock::now(), 1us, 20ms);
      const mw::Result<mw::Message> message = manager_.recv_any({.timeout = timeout}).wait();
      const Clock::time_point now = Clock::now();
      interrupts_.check();
      if (message) {
        record_message(*message, now);
      } else if (ends_a_session(message.error())) {
        record_loss(message.error(), now);
      } else if (message.error().code != mw::Errc::timeout) {
        throw mw::Exception(message.error());
      }
      if (now >= next_progress_) show_progress();
    }
  }

  void record_message(const mw::Message& message, Clock::time_point now) {
    printer_.connected(message.from);
    const int rank = world_index(message.from.world_name());
    if (sender(rank).checker.received(mw::tools::verify_payload(message), now)) {
      timeline_.heard_from(0, rank, message.from.incarnation(), now);
    }
  }

  void record_loss(const mw::Error& error, Clock::time_point now) {
    const int rank = world_index(error.world);
    const Phase before = sender(rank).checker.phase();
    sender(rank).checker.lost(now);
    timeline_.lost(0, error.peer.incarnation(), now);
    if (before == Phase::ended) return;
    printer_.failed(error);
    std::optional<mw::Duration> noticed;
    for (const mw::tools::Incident& incident : timeline_.incidents()) {
      if (before == Phase::faulty && incident.rank == rank) noticed = incident.time_to_notice();
    }
    print_with_time((noticed ? "Noticed after " + format_duration(*noticed) : "Unexpected") + ": " +
                    reason_in(error));
  }

  void show_progress() {
    constexpr std::size_t max_columns = 4;
    std::ostringstream line;
    for (Sender& one : std::span(senders_).first(std::min(senders_.size(), max_columns))) {
      const std::uint64_t messages = one.checker.totals().messages;
      const std::uint64_t fresh = messages - std::exchange(one.messages_shown, messages);
      line << "    " << one.world.name() << ':' << std::setw(6) << fresh;
    }
    print_with_time(line.str() +
                    (senders_.size() > max_columns ? " ... messages/s" : " messages/s"));
    next_progress_ += 1s * (1 + (Clock::now() - next_progress_) / 1s);
  }

  void print_with_time(const std::string& text) const {
    std::ostringstream line;
    line << '[' << std::fixed << std::setprecision(1) << std::setw(4)
         << std::chrono::duration<double>(Clock::now() - start_).count() << " s] " << text;
    print_line(line.str());
  }

  const Options& options_;
  /// Before the manager, whose threads must inherit the blocked signals.
  mw::tools::Interrupts interrupts_;
  LinePrinter printer_;
  mw::WorldManager manager_;
  /// After the manager, so that an interrupt kills a frozen sender before the manager waits for it.
  std::vector<Sender> senders_;
  mw::tools::Timeline timeline_;
  mw::Duration timeout_{};
  /// How long a sender may take to be noticed, to heal or to finish.
  mw::Duration patience_{};
  /// The bytes in use at the start and after each healing.
  std::vector<std::size_t> gpu_memory_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_progress_ = Clock::time_point::max();
};

}  // namespace

int run_chaos(const Options& options) {
  return options.chaos_sender ? run_sender(*options.chaos_sender, options) : Leader(options).run();
}

}  // namespace demo
