// Network: hosts in network namespaces of their own, joined by a switch that can cut one off.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace manyworld::tools {

/// Nothing is added to this process's own namespace, and the destructor removes everything.
class Network {
 public:
  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  /// Makes the hosts, or returns why this machine does not allow it.
  [[nodiscard]] std::optional<std::string> create(int hosts);

  [[nodiscard]] static std::string address(int host);
  /// The words that, put before a command, run it on `host`.
  [[nodiscard]] static std::vector<std::string> on(int host);

  /// Drops the host's packets in both directions, without telling anybody.
  static void cut(int host);
  static void heal(int host);

 private:
  std::vector<std::string> namespaces_;
};

}  // namespace manyworld::tools
