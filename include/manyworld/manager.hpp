// WorldManager: the owner of a process's worlds, listeners and control thread.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "manyworld/event.hpp"
#include "manyworld/inbox.hpp"
#include "manyworld/log.hpp"
#include "manyworld/world.hpp"

namespace manyworld {

struct ManagerOptions {
  /// Runs on the world's serial callback queue: in order within a world, and concurrently for
  /// different worlds. It may block and call the API.
  std::function<void(const Event&)> on_event{};
  /// Empty means standard error.
  LogSink log{};
  /// Unset means MANYWORLD_LOG (debug, info, warning, error or off), or else `warning`.
  std::optional<LogLevel> log_level{};

  /// A secret that both ends of every connection prove that they know, for all of this manager's
  /// worlds and for its status. Links that leave the machine are encrypted with it. Empty means
  /// `token_file`, or else MANYWORLD_TOKEN, or else the file that MANYWORLD_TOKEN_FILE names. White
  /// space around a token is ignored. With none, only this user's local processes are admitted.
  std::string token{};
  std::string token_file{};
  /// The longest name of a world, joined or accepted: 1 to 4096.
  std::size_t max_name_bytes = 255;
  /// The half-finished handshakes of one listener. One more displaces the oldest.
  std::size_t max_handshakes = 2048;

  // Two choices for a trusted network. Both ends of a connection must make them.

  /// True admits anybody with no token, over links that are not encrypted. It cannot go with a
  /// token. Unset means MANYWORLD_ALLOW_STRANGERS (1 or 0), which a token overrides, or else false.
  std::optional<bool> allow_strangers{};
  /// False still asks for the token, but then sends messages in the clear. Unset means
  /// MANYWORLD_ENCRYPT (1 or 0), or else true.
  std::optional<bool> encrypt{};

  // Limits for all of this manager's worlds together.

  /// The bytes of messages that are fetched before a receive asks for them, and of freed buffers
  /// that are kept for reuse. Beyond it, a message is fetched only for a receive that waits.
  std::size_t memory_limit = std::size_t{512} << 20U;
  /// The threads that run the program's callbacks and deleters at one time: at least 1. Beyond it
  /// they wait their turn. Transfers, timeouts and collectives never wait for them.
  std::size_t max_callback_threads = 64;
  /// Of the process's limit on open descriptors, this many are left to the program: a newcomer that
  /// would take one of them is refused. Unset means an eighth of the limit, but at most 1,024.
  std::optional<std::size_t> descriptor_reserve{};
};

struct FetchOptions {
  /// As in ManagerOptions, the environment included.
  std::string token{};
  std::string token_file{};
  /// For the whole call.
  Duration timeout = std::chrono::seconds(5);
  /// As in WorldOptions. With no token, it reaches a local manager in another network namespace.
  std::string socket_directory{};
};

/// Asks the manager that listens at `address` for its status, and blocks until it has answered. It
/// fails with `invalid_argument`, `unavailable` (no manager answers there), `timeout`,
/// `unauthorized` or `incompatible`. World names come as they are, so escape them for display; in
/// all other text, control characters have been escaped.
MANYWORLD_API Result<ManagerStatus> fetch_status(std::string_view address,
                                                 const FetchOptions& options = {});

/// The `transfer_timeout` that a world with these options gets. Throws as `join` does.
MANYWORLD_API Duration transfer_timeout_of(const WorldOptions& options);

/// The handle of one WorldManager::accept call. Dropping it changes nothing.
class MANYWORLD_API Acceptor {
 public:
  Acceptor() = default;

  /// The address that members dial, with the real port if port 0 was asked for.
  [[nodiscard]] const std::string& address() const noexcept;
  /// Stops accepting new worlds. Those already accepted go on.
  void close() const;

 private:
  friend struct detail::Access;
  explicit Acceptor(std::shared_ptr<detail::AcceptorImpl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<detail::AcceptorImpl> impl_;
};

/// As a rule one per process. Every call is thread-safe. In a forked child, an inherited manager
/// and its handles fail with `forked`, and a new manager works.
class MANYWORLD_API WorldManager {
 public:
  /// These throw Exception for a limit out of range or a token that cannot be read.
  WorldManager();
  explicit WorldManager(ManagerOptions options);
  WorldManager(const WorldManager&) = delete;
  WorldManager& operator=(const WorldManager&) = delete;
  /// Closes as `close()` does, and writes an error to the log if that cuts something off.
  ~WorldManager();

  /// Becomes a member and returns at once. Members may start in any order, and the world heals by
  /// itself from then on. Throws Exception for invalid options, a busy port, a name in use, a
  /// `lookup` file that cannot be written or a backend that cannot be loaded.
  World join(const WorldOptions& options);

  /// Hosts any world whose name matches, from the moment that a member asks for it. Such a world
  /// closes once its members are gone and their messages and losses have been received.
  /// Throws as `join` does.
  Acceptor accept(const AcceptOptions& options);

  /// The open world of that name, or an empty World.
  [[nodiscard]] World find(std::string_view name) const;

  /// `inbox().recv_any(options)`.
  Work<Message> recv_any(const WaitOptions& options = {});
  /// The inbox of every world that was given no other.
  [[nodiscard]] Inbox inbox() const;
  /// A new inbox, for WorldOptions::inbox.
  [[nodiscard]] Inbox make_inbox();

  [[nodiscard]] ManagerStatus status() const;
  /// Sets ManagerStatus::not_ready, for layers that are built on this manager.
  void set_not_ready(std::string reason);
  /// Writes a line to this manager's log, for layers that are built on it. It never blocks.
  void log(LogLevel level, std::string_view line) const;

  /// Leaves every world as World::leave does, and closes every inbox. It fails with `timeout` if it
  /// had to cut something off, but has closed all the same. It is idempotent and safe from a
  /// callback.
  ///
  /// It then waits for callbacks, and leaves those behind that are still stuck after 5 s. With a
  /// `timeout`, all of this takes that long plus at most a second.
  ///
  /// While it waits for peers, it calls `interrupted` on this thread 40 times a second. Once that
  /// returns true, as it might after a signal, whatever is unfinished is cut off. It must not
  /// throw.
  Result<void> close(std::optional<Duration> timeout = {},
                     const std::function<bool()>& interrupted = {}) noexcept;

 private:
  std::shared_ptr<detail::ManagerImpl> impl_;
};

}  // namespace manyworld
