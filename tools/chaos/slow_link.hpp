// SlowLink: two hosts, joined by a link with a delay, a rate, a bounded queue and losses.
#pragma once

#include <array>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "chaos/delay_line.hpp"
#include "chaos/network_namespace.hpp"
#include "chaos/tunnel.hpp"

namespace manyworld::tools {

/// The hosts, 0 and 1, are network namespaces. A thread of this process relays their packets, so
/// the kernel needs no netem. Every call is thread-safe.
class SlowLink {
 public:
  /// Why this process cannot make one, such as that it is not root.
  [[nodiscard]] static std::optional<std::string> why_unavailable();

  /// Both hosts use `congestion_control`, or the machine's default if that is empty. Throws
  /// std::system_error, or as DelayLine does.
  explicit SlowLink(const LinkShape& shape, const std::string& congestion_control = {});
  SlowLink(const SlowLink&) = delete;
  SlowLink& operator=(const SlowLink&) = delete;
  ~SlowLink();

  [[nodiscard]] static std::string address(int host);
  /// While the result exists, this thread is on `host`.
  [[nodiscard]] NetworkNamespace::Visit visit(int host) const;

  /// Holds back what the programs on `host` send from now on. Its kernel's acknowledgements still
  /// pass, so data flows to it as before.
  void hold_data_from(int host);
  void release_data_from(int host);

  [[nodiscard]] PacketCounts counts_from(int host) const;

 private:
  /// A host, and the direction that leads away from it.
  struct End {
    End(int index, LinkShape shape, const std::string& congestion_control);

    NetworkNamespace host;
    Tunnel tunnel;
    DelayLine line;
    bool holding = false;
    std::vector<Packet> held;
  };

  void relay();
  /// Returns when the next packet is due.
  DelayLine::Time move_packets(End& from, const End& to);

  mutable std::mutex mutex_;
  std::array<End, 2> ends_;
  /// Only the relay uses it.
  int packets_read_ = 0;
  /// The relay looks again after any byte, and ends once this is shut down.
  Pipe doorbell_ = make_socket_pair();
  std::thread relay_;
};

}  // namespace manyworld::tools
