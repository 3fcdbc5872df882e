// TcpPath: tunes a socket for its path, so that nothing waits long in its queue or for a retry.
#pragma once

#include <cstddef>

#include "core/path_report.hpp"

namespace manyworld::detail {

/// Whatever is written waits behind the unsent bytes, which the kernel would let grow to megabytes.
class TcpPath {
 public:
  /// `socket` must outlive it.
  explicit TcpPath(int socket);

  /// As Link's. It has no effect before Linux 6.15.
  void set_patience(Duration patience) noexcept;

  /// What the path carries in about 2 ms.
  [[nodiscard]] std::size_t chunk_limit() const noexcept { return chunk_limit_; }
  void on_written(std::size_t bytes) noexcept {
    written_ += bytes;
    if (written_ >= 2 * chunk_limit_) measure();
  }

 private:
  void measure() noexcept;
  void set_chunk_limit(std::size_t bytes) noexcept;

  int socket_;
  std::size_t chunk_limit_ = 0;
  /// Since the last `measure`.
  std::size_t written_ = 0;
};

PathReport path_report_of(int socket) noexcept;

}  // namespace manyworld::detail
