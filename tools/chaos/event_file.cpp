// Follows an event file, and parses its lines.
#include "chaos/event_file.hpp"

#include <cerrno>
#include <cstdio>
#include <sstream>
#include <utility>

#include "core/text.hpp"
#include "process/descriptor.hpp"
#include "text/arguments.hpp"

namespace manyworld::tools {

std::optional<EventRecord> parse_event(const std::string& line) {
  enum Field { time, kind, world, rank, incarnation, peer_rank, peer_incarnation, cause, count };
  std::vector<std::string> fields;
  std::istringstream text(line + '\t');
  for (std::string field; std::getline(text, field, '\t');) fields.push_back(field);
  if (fields.size() < count) return std::nullopt;

  const auto nanoseconds = to_number<std::int64_t>(fields[time]);
  const auto own = to_number<std::uint64_t>(fields[incarnation]);
  const auto other = to_number<std::uint64_t>(fields[peer_incarnation]);
  const auto own_rank = to_number<int>(fields[rank]);
  if (!nanoseconds || nanoseconds < 0 || !own_rank || !own || !other) return std::nullopt;
  for (const EventKind known : {EventKind::formed, EventKind::peer_joined, EventKind::peer_lost,
                                EventKind::peer_left, EventKind::closed}) {
    if (fields[kind] != to_string(known)) continue;
    return EventRecord{.time = std::chrono::steady_clock::time_point(Duration(*nanoseconds)),
                       .kind = known,
                       .world = detail::printable(fields[world]),
                       .incarnation = *own,
                       .peer_incarnation = *other,
                       .cause = detail::printable(fields[cause]),
                       .rank = *own_rank};
  }
  return std::nullopt;
}

EventFile::EventFile(std::string path) : path_(std::move(path)) {
  if (!std::ofstream(path_)) fail(errno, "cannot write " + path_);
}

EventFile::~EventFile() { std::remove(path_.c_str()); }

std::vector<EventRecord> EventFile::read() {
  std::vector<EventRecord> events;
  std::ifstream file(path_);
  file.seekg(offset_);
  // A line without its newline is still being written.
  for (std::string line; std::getline(file, line) && !file.eof();) {
    offset_ += std::ssize(line) + 1;
    if (std::optional<EventRecord> event = parse_event(line)) {
      events.push_back(std::move(*event));
    }
  }
  return events;
}

}  // namespace manyworld::tools
