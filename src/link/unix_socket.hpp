// Unix sockets with a name, among the network namespace's abstract sockets or in a directory.
#pragma once

#include <string>

#include "core/process.hpp"

namespace manyworld::detail {

// An empty `directory` means the abstract sockets. No call blocks, and no socket does.

class UnixListener {
 public:
  /// Throws Exception.
  UnixListener(const std::string& name, const std::string& directory);
  UnixListener(const UnixListener&) = delete;
  UnixListener& operator=(const UnixListener&) = delete;
  ~UnixListener();

  /// Empty, with `errno` set, if nobody waits.
  [[nodiscard]] Fd accept() const;

 private:
  std::string path_;
  Fd socket_;
};

/// Empty, with `errno` set, if it cannot connect. Throws Exception if there is no socket to be had.
Fd connect_unix(const std::string& name, const std::string& directory);

}  // namespace manyworld::detail
