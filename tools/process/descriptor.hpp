// Owned descriptors, pipes, and the reading of lines from them.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <utility>

namespace manyworld::tools {

/// Throws std::system_error for an errno value.
[[noreturn]] void fail(int error, const std::string& what);

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) noexcept : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() { close(); }

  [[nodiscard]] int get() const noexcept { return number_; }
  [[nodiscard]] bool is_open() const noexcept { return number_ >= 0; }
  void close() noexcept;

 private:
  int number_ = -1;
};

struct Pipe {
  Descriptor reader;
  Descriptor writer;
};

Pipe make_pipe();
/// Unlike a pipe, a socket can be written without the risk of SIGPIPE.
Pipe make_socket_pair();

/// Splits what comes from a pipe into lines. One of over a MiB comes in pieces.
struct LineReader {
  using Time = std::chrono::steady_clock::time_point;

  /// Appends one read to `unread`. False if nothing came by `deadline`.
  bool fill(Time deadline);
  /// The next line, without its newline. Nothing if `deadline` passes or the input ends.
  std::optional<std::string> read_line(Time deadline);
  [[nodiscard]] bool ended() const noexcept { return !source.is_open() && unread.empty(); }

  Descriptor source;
  std::string unread;
};

}  // namespace manyworld::tools
