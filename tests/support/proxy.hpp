// Proxy: a loopback TCP relay that plays a faulty network between two members.
#pragma once

#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <thread>

#include "support/sockets.hpp"

namespace manyworld::test {

class Proxy {
 public:
  enum class Mode {
    open,
    slow,     ///< Passes about 30 MB a second.
    trickle,  ///< Passes at most 4 KB a second.
    silent,   ///< Keeps connections open, and passes nothing.
    cut,      ///< Closes every connection, and each new one.
  };

  enum class From { dialler, target };
  /// Sees the bytes of each read before they are passed on, and may change them.
  using Filter = std::function<void(std::string& bytes)>;

  /// Relays to `target_port` on 127.0.0.1.
  explicit Proxy(int target_port);

  /// Where to dial.
  [[nodiscard]] std::string address() const { return port_.address(); }

  /// Listens in the calling thread's network namespace from now on, and dials where it did before.
  void listen_here();
  void set(Mode mode);
  void set_filter(From from, Filter filter);
  /// Closes the dialler's side of each connection, and leaves the target's side open and silent.
  void leave_half_open();

 private:
  struct Side {
    Socket socket;
    /// Read from this side, and not yet written to the other.
    std::string held{};
    bool ended = false;
  };
  struct Connection {
    Side dialler;
    Side target;
  };

  bool relay(Side& from, const Side& to, const Filter& filter) const;
  /// Returns whether there may be more to do at once.
  bool step();

  int target_port_;
  Port port_;
  Socket listener_;
  std::mutex mutex_;
  Mode mode_ = Mode::open;
  Filter from_dialler_;
  Filter from_target_;
  std::list<Connection> connections_;
  std::list<Socket> half_open_;
  std::jthread thread_;
};

}  // namespace manyworld::test
