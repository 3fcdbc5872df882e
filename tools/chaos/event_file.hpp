// Reads the events that a rank's library writes to its MANYWORLD_EVENT_FILE.
#pragma once

#include <chrono>
#include <cstdint>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "manyworld/event.hpp"

namespace manyworld::tools {

/// One line of an event file.
struct EventRecord {
  std::chrono::steady_clock::time_point time{};
  EventKind kind = EventKind::formed;
  /// This and `cause` have no control characters.
  std::string world{};
  std::uint64_t incarnation = 0;
  std::uint64_t peer_incarnation = 0;
  std::string cause{};
  /// The writer's rank in that world.
  int rank = 0;
};

/// Nothing for a line that is damaged, or of a kind that this version does not know.
std::optional<EventRecord> parse_event(const std::string& line);

/// Makes an empty file, follows it as it grows, and removes it in the end.
class EventFile {
 public:
  explicit EventFile(std::string path);
  EventFile(const EventFile&) = delete;
  EventFile& operator=(const EventFile&) = delete;
  ~EventFile();

  [[nodiscard]] const std::string& path() const { return path_; }
  /// The whole lines that have been added since the last call.
  std::vector<EventRecord> read();

 private:
  std::string path_;
  /// Where the next read starts. The file is opened for each read, so it holds no descriptor.
  std::streamoff offset_ = 0;
};

}  // namespace manyworld::tools
