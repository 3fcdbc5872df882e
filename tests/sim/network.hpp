// The simulated network: ordered connections between machines, which can be held up or go dead.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <vector>

#include "plan.hpp"

namespace manyworld::detail::sim {

class Participant;
class SimulatedLink;
struct SessionRecord;

/// Each rank has a machine, and another for its rivals.
inline constexpr int max_machines = 2 * max_ranks;

/// A step of the handshake, some of a session's bytes, or the end of the stream.
struct Packet {
  enum class Kind { hello, welcome, confirm, admit, refusal, bytes, eof };

  Kind kind;
  /// An incarnation, a refusal's code, or a number of bytes.
  std::uint64_t value = 0;
  TimePoint due{};
};

/// One end of a connection.
struct Socket {
  Participant* owner = nullptr;
  /// Null if nobody listened.
  Socket* far = nullptr;
  /// These two are set once the handshake is done. The link is null again when it is destroyed.
  SessionRecord* session = nullptr;
  SimulatedLink* link = nullptr;
  /// The rank that this end dialled, or -1 if it answers.
  int dialled = -1;
  /// When the dial is given up.
  TimePoint deadline = never;
  bool closed = false;
  /// Nothing more arrives, not even the end of the stream.
  bool dead = false;
  /// Nothing arrives before then.
  TimePoint held_until{};

  /// What is on its way here, from `next_packet` on.
  std::vector<Packet> packets{};
  std::size_t next_packet = 0;
  /// The session's bytes that have been written for this end, and how many of them it has read.
  std::vector<std::byte> bytes{};
  std::size_t bytes_read = 0;
  /// The end of the stream has arrived.
  bool at_eof = false;
  /// The time of the last heartbeat that the far end has left in shared memory.
  std::optional<TimePoint> pulse{};
  bool arrival_scheduled = false;
};

class Network {
 public:
  static constexpr Duration max_latency = 4ms;
  /// How long TCP may take to send again, once a path is back.
  static constexpr Duration max_retransmission = 40ms;

  explicit Network(Random& random) : latency_limit_(random.spread(50us, max_latency)) {}

  /// `listener` is null if nobody has the port. Its kernel accepts, even while it is paused.
  Socket& connect(Participant& dialer, Participant* listener);
  void send(Socket& from, Packet packet);
  /// The next packet that has arrived, if any.
  std::optional<Packet> receive(Socket& socket);
  /// Has the socket's link, or else its owner, called when the next packet arrives.
  void await_packet(Socket& socket);
  /// The session's bytes that have been written for this end and are still on their way.
  [[nodiscard]] std::size_t bytes_in_flight(const Socket& socket) const;
  void close(Socket& socket);
  /// Sends this end a reset, which overtakes and destroys what is still on its way to it.
  void reset(Socket& socket);

  /// Holds up what goes from one machine to the other, as TCP does when its packets are lost.
  void cut(int from, int to);
  void heal(int from, int to);
  /// The last moment at which something that goes to this end is held up.
  [[nodiscard]] TimePoint held_until(const Socket& socket) const;

  std::deque<Socket>& sockets() noexcept { return sockets_; }

 private:
  void put(Socket& to, Packet packet);
  [[nodiscard]] TimePoint next_arrival(const Socket& socket) const;

  Duration latency_limit_;
  std::deque<Socket> sockets_;
  /// By source and destination; `never` while the path is cut.
  std::array<std::array<TimePoint, max_machines>, max_machines> open_from_{};
};

}  // namespace manyworld::detail::sim
