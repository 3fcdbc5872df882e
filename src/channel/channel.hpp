// Channel: another way than the link to move one session's payload bytes.
//
// A module uses only headers, and links nothing of the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include <vector>

#include "channel/group.hpp"
#include "link/wire.hpp"
#include "manyworld/fwd.hpp"

namespace manyworld::detail {

enum class Direction { outgoing, incoming };

/// The payload of one accepted offer. Both sides start the transfers of a direction in the same
/// order, with pieces of the same sizes, none of them empty.
struct Transfer {
  std::uint64_t id = 0;
  std::vector<std::span<std::byte>> pieces;
};

/// The session, as its channel sees it. The channel calls it only from workers or a thread of
/// its own, with none of its own locks held.
class ChannelHost {
 public:
  virtual ~ChannelHost() = default;

  /// Sends bytes over the link to the other side's `Channel::on_control`.
  virtual void send_control(ConstBytes control) = 0;
  /// Once, when transfers no longer have to wait for the channel to be set up.
  virtual void connected() = 0;
  /// Connecting has not begun, because one side's GPU is paused. Its time limit starts again.
  virtual void postponed() = 0;
  /// A part of some transfer has moved.
  virtual void progressed(Direction direction) = 0;
  /// All of the transfer has moved, and the channel has let go of its memory.
  virtual void finished(Direction direction, std::uint64_t id) = 0;
  /// Ends the session.
  virtual void failed(const std::exception& error) = 0;
  /// Once, after an `abort` that returned false: the channel has let go of all memory.
  virtual void released() = 0;
};

/// The session calls it with its lock held, so no call may block or call the host. The channel is
/// never destroyed on the control thread; its destructor may block, and returns its resources.
class Channel {
 public:
  virtual ~Channel() = default;

  virtual void start(Direction direction, Transfer transfer) = 0;
  /// False if the control message breaks the protocol.
  virtual bool on_control(ByteReader& control) = 0;
  /// Gives up all transfers for good. True if it has let go of their memory already.
  virtual bool abort() = 0;
};

struct ChannelSetup {
  std::shared_ptr<ChannelHost> host;
  /// The two sides of a session differ in this.
  bool lower_rank = false;
  /// The IP address at which the peer reaches this end.
  std::string local_host;
  std::string socket_directory;
  /// The limit on connecting.
  Duration timeout{};
  /// Runs a job that may block, with SIGPIPE blocked.
  std::function<void(std::function<void()>)> run_on_worker;
};

/// One per world. It owns what that world's channels and groups share.
class ChannelFactory {
 public:
  virtual ~ChannelFactory() = default;

  // These do not block.

  virtual std::shared_ptr<Channel> open(ChannelSetup setup) = 0;
  virtual std::shared_ptr<Group> open_group(GroupSetup setup) = 0;
};

/// What a module exports, as `manyworld_channel_module`.
struct ChannelModule {
  /// Changes with this header and with group.hpp.
  static constexpr int current_version = 5;

  int version = current_version;
  std::unique_ptr<ChannelFactory> (*make_factory)() = nullptr;
};

}  // namespace manyworld::detail
