// What a rank's library saw, as read from its MANYWORLD_EVENT_FILE.
#pragma once

#include <chrono>
#include <cstdint>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "manyworld/event.hpp"

namespace manyworld::tools {

struct Sighting {
  std::chrono::steady_clock::time_point time{};
  EventKind kind = EventKind::formed;
  /// This and `cause` have no control characters.
  std::string world{};
  std::uint64_t incarnation = 0;
  std::uint64_t peer_incarnation = 0;
  std::string cause{};
};

/// Nothing for a line that is damaged, or of a kind that this version does not know.
std::optional<Sighting> parse_sighting(const std::string& line);

/// Makes an empty file, follows it as it grows, and removes it in the end.
class EventFile {
 public:
  explicit EventFile(std::string path);
  EventFile(const EventFile&) = delete;
  EventFile& operator=(const EventFile&) = delete;
  ~EventFile();

  [[nodiscard]] const std::string& path() const { return path_; }
  /// The whole lines that have been added since the last call.
  std::vector<Sighting> read();

 private:
  std::string path_;
  /// Opened for each read, so that a rank costs no descriptor here.
  std::streamoff offset_ = 0;
};

}  // namespace manyworld::tools
