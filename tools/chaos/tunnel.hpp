// Tunnel: a TUN interface, whose packets this process reads and writes.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "chaos/delay_line.hpp"
#include "chaos/network_namespace.hpp"

namespace manyworld::tools {

/// Its MTU is 1,500. No call blocks.
class Tunnel {
 public:
  /// With `batched`, TCP hands over up to 64 KiB as one Packet, as it does to a network card that
  /// cuts up segments itself. Throws std::system_error.
  Tunnel(const NetworkNamespace& host, const std::string& own_address,
         const std::string& other_address, bool batched);

  [[nodiscard]] int descriptor() const { return device_.get(); }
  /// The next IPv4 packet that the host has sent.
  std::optional<Packet> read();
  /// Gives the host a packet that another Tunnel has read.
  void write(const Packet& packet) const;

  /// True for TCP with a payload, and so false for a bare acknowledgement.
  static bool carries_data(const Packet& packet);
  /// If `next` continues the TCP data of `batch`, appends it and returns true. A network card joins
  /// the packets that arrive together in the same way.
  static bool join(Packet& batch, const Packet& next);

 private:
  Descriptor device_;
  std::vector<std::byte> buffer_;
};

}  // namespace manyworld::tools
