// A directory and a port that a run holds for as long as it lasts.
#pragma once

#include <string>

#include "process/descriptor.hpp"

namespace manyworld::tools {

/// A new empty directory, for this user alone, that is removed with its contents.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] bool empty() const;

 private:
  std::string path_;
};

/// A port that is bound with SO_REUSEADDR but not listened on. A host can come and go there, dials
/// are refused in between, and the kernel hands it to nobody else.
class Port {
 public:
  Port();

  [[nodiscard]] int number() const { return number_; }
  /// `host:port`.
  [[nodiscard]] std::string address(std::string_view host = "127.0.0.1") const;

 private:
  Descriptor holder_;
  int number_ = 0;
};

/// Whether something already listens where a host with this address would: at `host` if that is
/// `localhost` or an IP address, and otherwise on any interface.
bool port_is_taken(const std::string& host, int port);

}  // namespace manyworld::tools
