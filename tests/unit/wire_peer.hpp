// A member played by hand over a loopback socket, so that a test decides every packet and frame.
#pragma once

#include <chrono>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>

#include "core/process.hpp"
#include "core/time.hpp"
#include "link/frame.hpp"
#include "link/handshake.hpp"
#include "manyworld/manyworld.hpp"

namespace manyworld::detail {

/// How long a test waits for something that must happen. Whatever waits throws after it.
inline constexpr Duration patience = std::chrono::seconds(20);
/// A watchdog timeout that outlasts every test, so a hand-played member needs no heartbeats.
inline constexpr Duration long_timeout = std::chrono::hours(1);

void until(const std::function<bool()>& condition);

template <class T>
Result<T> outcome(Work<T> work) {
  if (!work.wait_for(patience)) throw std::runtime_error("an operation never ended");
  return work.wait();
}

/// The options of a real member, over TCP.
WorldOptions options_for(std::string name, int rank, int size, std::string address = "127.0.0.1:0");
/// What a hand-played member says to `world`.
Hello hello_to(const World& world, int rank, std::uint64_t incarnation);
/// Whether a message gets from one real member to another.
bool delivers(const World& from, const World& to);

class WirePeer {
 public:
  explicit WirePeer(Fd socket) : socket_(std::move(socket)) {}

  /// Dials and says `first`, with no opening before it.
  static WirePeer knock(const std::string& address, const HandshakePacket& first);
  /// Dials, shows that it is local, and says `request`.
  static WirePeer greet(const std::string& address, const HandshakePacket& request,
                        Opening opening = {});
  /// The whole handshake. It returns once `world` has the session and has granted credit.
  static WirePeer join(const World& world, int rank, std::uint64_t incarnation);

  /// Answers the opening of a local dialer, and returns its hello.
  Hello invite() const;

  /// The other side is free to have hung up.
  void write(ConstBytes bytes) const;
  void say(const HandshakePacket& packet) const;
  /// The next packet, which must be a T.
  template <class T>
  T hear() const {
    return std::get<T>(next_packet());
  }

  void frame_with(FrameType type, const ByteWriter& body, ConstBytes payload = {}) const;
  template <class... Fields>
  void frame(FrameType type, const Fields&... fields) const {
    ByteWriter body;
    body.put(fields...);
    frame_with(type, body);
  }
  void message(const Tensor& tensor, Tag tag = 0) const;
  void offer(std::uint64_t id, const Tensor& tensor, Route route = Route::tcp) const;
  void data(std::uint64_t id, ConstBytes part) const;

  /// Skips other frames.
  void await_frame(FrameType type) const;
  /// Skips whatever comes first.
  void await_hang_up() const;
  [[nodiscard]] int descriptor() const noexcept { return socket_.get(); }
  void hang_up() { socket_ = Fd(); }

 private:
  [[nodiscard]] HandshakePacket next_packet() const;
  /// Zero at the end of the stream.
  [[nodiscard]] std::size_t read_some(Bytes into) const;
  void read(Bytes into) const;

  Fd socket_;
};

/// A free loopback port at which the test answers dials.
class WireListener {
 public:
  WireListener();

  [[nodiscard]] std::string address() const;
  [[nodiscard]] WirePeer accept() const;
  /// The port stays reserved, for a listener with SO_REUSEADDR.
  void stop() { socket_ = {}; }

 private:
  Fd port_holder_;
  Fd socket_;
};

}  // namespace manyworld::detail
