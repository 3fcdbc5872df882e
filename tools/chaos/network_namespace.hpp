// NetworkNamespace: a network stack of its own, with no way out, which threads can enter.
#pragma once

#include <optional>
#include <string>

#include "process/descriptor.hpp"

namespace manyworld::tools {

/// It has no name, so the kernel removes it with its last user, even after a SIGKILL.
class NetworkNamespace {
 public:
  /// While one exists, the thread that made it is in the namespace. The sockets, threads and
  /// processes that it makes meanwhile stay there.
  class Visit {
   public:
    explicit Visit(const NetworkNamespace& visited);
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit();

   private:
    Descriptor origin_;
  };

  /// Why this process cannot make one, such as that it is not root.
  [[nodiscard]] static std::optional<std::string> why_unavailable();

  /// Its loopback is up. Its TCP sockets start with `congestion_control`, or with the machine's
  /// default if that is empty. Throws std::system_error.
  explicit NetworkNamespace(const std::string& congestion_control = {});

 private:
  Descriptor handle_;
};

/// What a new TCP socket of the calling thread starts with.
std::string default_congestion_control();

/// Brings up an interface of the calling thread's namespace.
void bring_up(const std::string& interface);
/// Sets how many packets may wait in such an interface.
void set_queue_length(const std::string& interface, int packets);
/// Gives an interface of the calling thread's namespace an IPv4 address, and one to send to.
void set_addresses(const std::string& interface, const std::string& own, const std::string& other);

}  // namespace manyworld::tools
