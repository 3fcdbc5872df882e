// The options of a world. These structs only ever grow at the end.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "manyworld/backend.hpp"
#include "manyworld/inbox.hpp"

namespace manyworld {

/// An address is `host:port`, `[ipv6]:port`, or a host or IPv6 address alone for this port.
inline constexpr int default_port = 29500;

struct WorldOptions {
  /// 1 to ManagerOptions::max_name_bytes bytes, unique within the manager. Members must agree on
  /// name, size and backend.
  std::string name{};
  int rank = 0;
  /// 1 to 4096.
  int size = 0;
  /// Where members dial rank 0. Rank 0 may give port 0 and read the port from World::address().
  /// A world of one needs no address, and neither does one with a `lookup`.
  std::string address{};
  Backend backend = Backend::automatic;
  /// A peer that is silent for this long is lost. Unset means MANYWORLD_TIMEOUT (seconds, or with
  /// `ms`), or else 2 s. At least 10 ms.
  std::optional<Duration> timeout{};
  /// Payloads up to this size travel with their header, without waiting for a receive. To another
  /// machine, larger ones go at once too if the receiver has room for them. At most 16 MiB.
  std::size_t inline_limit = std::size_t{64} << 10U;

  /// Where to listen; the port is optional. By default rank 0 listens on `address` if that is
  /// `localhost` or one of this machine's IP addresses, and otherwise on all interfaces. Other
  /// ranks listen on a free port at the local address of their connection to rank 0.
  std::string listen_address{};
  /// Where higher ranks dial this one, if that is not where it listens. The port is optional.
  std::string advertise_address{};
  /// False keeps the link on TCP whatever the backend.
  bool shared_memory = true;
  /// A directory that members on one machine all see. Across network namespaces, such as containers
  /// with a common volume, it lets them share memory, and shows that they are local.
  std::string socket_directory{};

  /// Empty means the manager's default inbox.
  Inbox inbox{};
  /// Makes the tensors of `recv` and `recv_any`. Empty means the world's own pool.
  Allocator allocator{};

  /// Per peer: the bytes of small messages and offers that may wait here unread. At least 4 KiB.
  std::size_t window = std::size_t{1} << 20U;
  /// Per peer: unfinished sends and pending receives. One more fails with `queue_full`.
  std::size_t max_pending_sends = 16384;
  std::size_t max_pending_receives = 16384;
  /// Per peer, within ManagerOptions::memory_limit: the bytes that an inbox fetches ahead, and that
  /// a peer on another machine may send beyond `window`. An inbox may always fetch one message.
  std::size_t prefetch_limit = std::size_t{64} << 20U;
  /// Within ManagerOptions::memory_limit: the bytes of this world's freed receive buffers that are
  /// kept, for a few seconds, for reuse.
  std::size_t pool_limit = std::size_t{256} << 20U;
  /// A started transfer that makes no progress for this long ends its session, and a `leave` with
  /// no timeout gives up on a peer that takes nothing for this long. Unset means five times
  /// `timeout`. A GPU channel first gets up to 30 s to connect.
  std::optional<Duration> transfer_timeout{};

  /// This member's GPU. `recv` and `recv_any` put tensors that were sent from a GPU here, and leave
  /// those that were sent from a CPU on the CPU. CUDA IPC and NCCL need a GPU on both sides. Unset
  /// means the CPU, or with the backend `nccl` the calling thread's current CUDA device.
  std::optional<Device> device{};
  /// Connects each session's channels as soon as it starts, and not at their first message.
  bool connect_early = false;

  /// In place of `address`: where rank 0 publishes its address under the world's name, and where
  /// the others read it before every dial. It is `file://PATH`, or `store://HOST:PORT/PREFIX` for
  /// torch's TCPStore. Any number of worlds can share one. `options_from_env` fills it in.
  std::string lookup{};
  /// The name of the network interface on which this member is reached, where `address` and
  /// `listen_address` leave that open. Of a list with commas, the first that has an address counts.
  std::string network_interface{};

  /// Limits on one message, sent or received. Beyond them an operation fails with `too_large`,
  /// and beyond the most that they can be set to with `invalid_argument`.
  /// The bytes of all its tensors: 1 to 2^60.
  std::size_t max_message_bytes = std::size_t{256} << 30U;
  /// 1 to 65,536.
  std::size_t max_tensors = 65536;
  /// Of each tensor: 1 to 64.
  std::size_t max_dimensions = 64;
  /// At most 16 MiB.
  std::size_t max_metadata_bytes = std::size_t{16} << 20U;

  /// The id of the launch that this member belongs to. Members with different ids refuse each
  /// other. Empty or `none` means any. It is no secret, and `options_from_env` fills it in.
  std::string job{};

  /// False lets you drop a received GPU tensor while kernels on any stream still use it. True
  /// spares the wait for the whole GPU that this takes: the memory of a dropped tensor is then used
  /// again as soon as the streams that you gave to `record_stream` are done with it.
  bool fence_recorded_streams_only = false;
  /// The most thread blocks that an NCCL kernel may take, for messages and for collectives. 0 means
  /// NCCL's own choice. Members must agree on both.
  int nccl_message_max_ctas = 4;
  int nccl_collective_max_ctas = 0;
};

struct AcceptOptions {
  /// The names to accept. `*` matches any run of characters and `?` any one.
  std::string pattern{};
  /// At least 2. This manager is rank 0.
  int size = 0;
  std::string address{};
  /// The other options of each accepted world. Its name, rank, size and address are ignored.
  WorldOptions world{};
  /// While this many accepted worlds are open, newcomers wait.
  std::size_t max_worlds = 16384;
};

struct ShrinkOptions {
  /// Fails with `Errc::timeout` after this long, and names the ranks that it waited for.
  std::optional<Duration> timeout{};
  /// The fewest ranks that may go on. Unset means a majority of the original world, so that two
  /// groups never go on at once.
  std::optional<int> min_size{};
  /// Ranks to leave out even if they are alive. Every caller must give the same ones.
  std::vector<int> exclude{};
};

struct LeaveOptions {
  /// What is unfinished after this long is cut off. Unset means to go on for as long as a peer
  /// takes data, and to give up on one that has taken nothing for `transfer_timeout`.
  std::optional<Duration> timeout{};
};

}  // namespace manyworld
