// The simulated network: ordered connections between machines, which can be held up or go dead.
#pragma once

#include <array>
#include <deque>
#include <span>
#include <vector>

#include "stage.hpp"

namespace manyworld::detail::sim {

class Node;
class Session;
struct Letter;

inline constexpr int max_ranks = 5;
/// Each rank has a machine, and another for its rivals.
inline constexpr int max_machines = 2 * max_ranks;

/// A note of the handshake or a frame, as in src/link/, or the end of the stream.
struct Packet {
  enum class Kind {
    hello,
    welcome,
    confirm,
    admit,
    refusal,
    message,
    offer,
    data,
    withdraw,
    accept,
    done,
    withdrawn,
    credit,
    want,
    unwant,
    heartbeat,
    roster,
    gate,
    evicted,
    goodbye,
    eof,
  };

  Kind kind;
  /// An incarnation, a refusal's code, a want's id or a credit.
  std::uint64_t value = 0;
  Letter* letter = nullptr;
  std::optional<Tag> tag{};
  std::span<const std::byte> bytes{};
  TimePoint due{};
};

/// One end of a connection.
struct Socket {
  Node* owner = nullptr;
  /// Null if nobody listened.
  Socket* far = nullptr;
  /// Once the handshake is done.
  Session* session = nullptr;
  /// The rank that this end dialled, or -1 if it answers.
  int dialled = -1;
  /// When the dial is given up.
  TimePoint deadline = never;
  bool closed = false;
  /// Nothing more arrives, not even the end of the stream.
  bool dead = false;

  std::vector<Packet> incoming{};
  std::size_t read = 0;
  bool armed = false;
};

class Network {
 public:
  static constexpr Duration max_latency = 4ms;
  /// How long TCP may take to send again, once a path is back.
  static constexpr Duration max_retransmission = 40ms;

  explicit Network(Stage& stage);

  /// `listener` is null if nobody has the port. Its kernel accepts, even while it is paused.
  Socket& connect(Node& dialer, Node* listener);
  void send(Socket& from, Packet packet);
  /// The next packet that has arrived. If there is none, the owner is called when there is.
  std::optional<Packet> receive(Socket& socket);
  void close(Socket& socket);
  /// Sends this end a reset, which overtakes and destroys what is still on its way to it.
  void reset(Socket& socket);

  /// Holds up what goes from one machine to the other, as TCP does when its packets are lost.
  void cut(int from, int to);
  void heal(int from, int to);
  /// The last moment at which either direction between the machines is held up.
  [[nodiscard]] TimePoint held_until(int one, int other) const;

  std::deque<Socket>& sockets() noexcept { return sockets_; }

 private:
  void put(Socket& to, Packet packet);
  void arm(Socket& socket);
  [[nodiscard]] TimePoint next_arrival(const Socket& socket) const;

  Stage& stage_;
  Duration latency_limit_;
  std::deque<Socket> sockets_;
  /// By source and destination; `never` while the path is cut.
  std::array<std::array<TimePoint, max_machines>, max_machines> open_from_{};
};

}  // namespace manyworld::detail::sim
