// What a world's sessions share: its settings and services. It outlives the world if handles do.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "channel/communicator.hpp"

#include "core/control_loop.hpp"
#include "core/log.hpp"
#include "core/memory_budget.hpp"
#include "core/process.hpp"
#include "core/user_code.hpp"
#include "gpu/memory.hpp"
#include "link/lookup.hpp"
#include "manyworld/options.hpp"
#include "protocol/session_state.hpp"
#include "watchdog/peer_processes.hpp"
#include "worlds/membership/roster.hpp"
#include "worlds/runtime/lost_sends.hpp"

namespace manyworld::detail {

/// WorldOptions, checked and with the defaults filled in.
struct Settings {
  /// Its allocator and inbox have been moved to the fields below.
  WorldOptions options;
  Duration timeout{};
  Duration transfer_timeout{};
  /// How far the window of a distant peer may grow.
  std::size_t max_window_extension = 0;
  Address address;
  std::optional<Address> listen_address;
  std::optional<Address> advertise_address;
  std::shared_ptr<const Allocator> allocator;
  std::shared_ptr<InboxImpl> inbox;
  /// If it is set, `address` is only for display.
  std::optional<Lookup> lookup;
  /// What a host with a lookup publishes there.
  std::optional<Listing> listing;
  /// The address of `network_interface`.
  std::optional<Endpoint> interface;
};

/// These throw Exception, naming the option that is wrong.
void require_range(std::string_view option, std::size_t value, std::size_t least, std::size_t most);
/// It may block. The allocator will be destroyed on `callback_threads`.
Settings check_options(const WorldOptions& options,
                       std::shared_ptr<ThreadQuota> callback_threads = nullptr);

/// The world, as its sessions see it. It is called on the control thread with no lock held.
class SessionOwner {
 public:
  virtual ~SessionOwner() = default;

  virtual void on_session_ended(const std::shared_ptr<Session>& session) = 0;
  virtual void on_roster(const Roster& roster) = 0;
  virtual void on_eviction(std::uint64_t incarnation) = 0;
  /// Something that closing waits for may have happened.
  virtual void review_closing() = 0;
};

/// The parts of a manager that its worlds' sessions use.
struct SessionServices {
  std::shared_ptr<Activity> activity;
  std::shared_ptr<Log> log;
  std::shared_ptr<ControlLoop> loop;
  std::shared_ptr<MemoryBudget> budget;
  std::shared_ptr<SpareBuffers> spares;
  /// For the program's callbacks and deleters.
  std::shared_ptr<ThreadQuota> callback_threads;
  /// For `Context::retire_in_turn`.
  std::shared_ptr<SerialQueue> retirements = std::make_shared<SerialQueue>();
  std::shared_ptr<PeerProcesses> peer_processes = std::make_shared<PeerProcesses>();
};

struct Context {
  Context(Settings checked, Communicator routes, const SessionServices& services);

  [[nodiscard]] const std::string& name() const noexcept { return settings.options.name; }

  template <class... Parts>
  [[nodiscard]] Error error(Errc code, int rank, const Parts&... parts) const {
    return {.code = code, .world = name(), .rank = rank, .cause = cat(parts...)};
  }

  template <class... Parts>
  void write_log(LogLevel level, const Parts&... parts) const {
    log->write(level, "world ", quoted(name()), ": ", parts...);
  }

  /// Calls `function(SessionOwner&)` later, on the control thread, if the world still lives.
  template <class F>
  void tell_owner(F function) const {
    loop->post([weak = owner, function = std::move(function)] {
      if (const auto strong = weak.lock()) function(*strong);
    });
  }

  /// Drops `resource` on a worker, and holds the world's `leave` back until it has gone.
  static void retire(const std::shared_ptr<Context>& context, std::shared_ptr<void> resource);
  /// The same for a resource that waits for no peer and no GPU. Thousands of those can go at once,
  /// so they share one worker.
  static void retire_in_turn(const std::shared_ptr<Context>& context,
                             std::shared_ptr<void> resource);
  /// The result is one of the `resources` for as long as it is held.
  static std::shared_ptr<void> count_as_resource(const std::shared_ptr<Context>& context);
  /// Call it regularly.
  void warn_if_callbacks_are_jammed(TimePoint now) const;
  /// One of the `resources` has gone.
  void count_returned_resource();

  const Settings settings;
  const Communicator communicator;
  const SessionOptions session_options;
  const std::shared_ptr<ControlLoop> loop;
  const std::shared_ptr<Log> log;
  const std::shared_ptr<PeerProcesses> peer_processes;
  const std::shared_ptr<ThreadQuota> callback_threads;
  const std::shared_ptr<SerialQueue> callbacks;
  const std::shared_ptr<DeleterQueue> deleters;
  const std::shared_ptr<SerialQueue> retirements;
  const std::shared_ptr<UnreadRefusalWarning> unread_refusal_warning =
      std::make_shared<UnreadRefusalWarning>(log);
  const std::shared_ptr<MemoryBudget> budget;
  const Memory memory;
  const OriginProcess origin;
  /// These two are set before any session exists.
  std::weak_ptr<SessionOwner> owner;
  bool accepted = false;
  /// Links and other resources that have not been returned yet.
  std::atomic<int> resources{0};
};

}  // namespace manyworld::detail
