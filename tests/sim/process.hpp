// A simulated process with one manager: the control loop, inbox and log that its worlds share.
#pragma once

#include <memory>
#include <vector>

#include "core/control_loop.hpp"
#include "core/log.hpp"
#include "core/memory_budget.hpp"
#include "core/spare_buffers.hpp"
#include "random.hpp"

namespace manyworld::detail::sim {

class Participant;
struct ReceiveRecord;
struct SendRecord;
struct SessionRecord;
struct StreamRecord;

/// A moment in the life of a process.
struct ProcessTime {
  TimePoint time;
  /// The clock, less the time that the process has spent paused.
  Duration awake{};
  int pauses = 0;
};

class Process {
 public:
  enum class Exit { crash, crash_with_reset, power_cut };

  Process(int rank, int machine);

  void exit(Exit how);
  void pause();
  void wake();
  /// Gives up the library's objects, at the end of the schedule.
  void release();

  /// The control loop's queue.
  void post(Job job);
  void run_posted();
  /// Whether the allocation or thread start that is being made fails.
  bool runs_short();
  void note_injected_failure() noexcept { failure_just_injected = failure_ever_injected = true; }

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int machine() const noexcept { return machine_; }
  [[nodiscard]] bool paused() const noexcept { return paused_; }
  /// Its leftover jobs still run, to free its memory, but nothing gets out of it.
  [[nodiscard]] bool exited() const noexcept { return exited_; }
  [[nodiscard]] bool running() const noexcept { return !paused_ && !exited_; }
  [[nodiscard]] ProcessTime time() const;
  /// The last moment at which it is not running.
  [[nodiscard]] TimePoint stopped_until() const noexcept { return running() ? woke_at_ : never; }

  std::shared_ptr<ControlLoop> loop;
  std::shared_ptr<Log> log;
  std::shared_ptr<MemoryBudget> budget;
  std::shared_ptr<SpareBuffers> spares;
  std::shared_ptr<InboxImpl> inbox;
  std::vector<Participant*> participants;

  TimePoint short_until{};
  /// The program is in a call that sends long metadata.
  bool sending_long_metadata = false;
  /// A shortage or a channel's failure, in the job that is running, or at any time.
  bool failure_just_injected = false;
  bool failure_ever_injected = false;
  bool transfer_ever_stalled = false;
  bool inbox_used = false;
  bool inbox_closed = false;

  /// Those whose end the checks have not seen yet.
  std::vector<SessionRecord*> open_sessions;
  std::vector<SendRecord*> unfinished_sends;
  std::vector<ReceiveRecord*> unfinished_receives;
  std::vector<StreamRecord*> unfinished_streams;
  /// Those whose Work the program holds.
  std::vector<SendRecord*> held_sends;
  std::vector<ReceiveRecord*> held_receives;

 private:
  int rank_;
  int machine_;
  std::vector<Job> posted_;
  bool paused_ = false;
  bool exited_ = false;
  TimePoint paused_at_;
  TimePoint woke_at_;
  Duration time_paused_{};
  int pauses_ = 0;
};

/// While it lives nothing runs short, so that the program can make its own tensors.
class NoShortage {
 public:
  explicit NoShortage(Process& process)
      : process_(process), until_(std::exchange(process.short_until, {})) {}
  NoShortage(const NoShortage&) = delete;
  NoShortage& operator=(const NoShortage&) = delete;
  ~NoShortage() { process_.short_until = until_; }

 private:
  Process& process_;
  TimePoint until_;
};

}  // namespace manyworld::detail::sim
