// Stamps each event at once, and writes it on a worker, since a file can block.
#include "worlds/manager/event_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>

#include "core/process.hpp"

namespace manyworld::detail {
namespace {

constexpr int max_queued_events = 65536;

/// Read at load time, because the control thread's getenv could race with the program's setenv.
const char* const event_file_path = ::secure_getenv("MANYWORLD_EVENT_FILE");

struct EventFile {
  std::shared_ptr<SerialQueue> queue = std::make_shared<SerialQueue>();
  std::atomic<int> queued{0};
  std::atomic<bool> complained{false};

  void complain_once(Log& log, std::string_view why) {
    if (complained.exchange(true)) return;
    log.write(LogLevel::warning, "events are missing from MANYWORLD_EVENT_FILE ",
              quoted(event_file_path), ": ", why);
  }
};

/// One write, so that the lines of processes that share the file do not mix.
bool append_line(const std::string& line) {
  const int file =
      ::open(event_file_path, O_WRONLY | O_APPEND | O_CREAT | O_NONBLOCK | O_CLOEXEC, 0600);
  if (file < 0) return false;
  const bool whole = ::write(file, line.data(), line.size()) == std::ssize(line);
  const int error = errno;
  ::close(file);
  errno = error;
  return whole;
}

}  // namespace

void record_event(const Services& services, const Context& context, std::uint64_t incarnation,
                  EventKind kind, const Peer& peer, const std::optional<Error>& error) {
  if (event_file_path == nullptr || *event_file_path == '\0') return;
  auto& file = per_process<EventFile>();
  if (file.queued >= max_queued_events) return file.complain_once(*context.log, "it is slow");

  std::string line =
      cat(Duration(Clock::now().time_since_epoch()).count(), "\t", to_string(kind), "\t",
          printable(context.name()), "\t", context.settings.options.rank, "\t", incarnation, "\t",
          peer.rank(), "\t", peer.incarnation(), "\t", error ? printable(error->cause) : "", "\n");
  ++file.queued;
  // So that the manager's `close` waits for the line.
  const std::shared_ptr<Activity> activity = services.activity;
  if (activity) activity->change(+1);
  file.queue->post([&file, activity, log = context.log, line = std::move(line)] {
    if (!append_line(line)) file.complain_once(*log, errno_text(errno));
    --file.queued;
    if (activity) activity->change(-1);
  });
}

}  // namespace manyworld::detail
