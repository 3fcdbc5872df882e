// Queues lines, and writes them.
#include "cli/output_queue.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "core/text.hpp"
#include "process/output.hpp"
#include "text/format.hpp"

namespace manyworld::cli {
namespace {

constexpr std::size_t backed_up_bytes = std::size_t{1} << 20U;
/// Only the command's own lines and those of ended ranks come on top of `backed_up_bytes`.
constexpr std::size_t most_queued_bytes = std::size_t{64} << 20U;

bool streams_are_one_file() {
  struct stat output {};
  struct stat errors {};
  return ::fstat(STDOUT_FILENO, &output) == 0 && ::fstat(STDERR_FILENO, &errors) == 0 &&
         output.st_dev == errors.st_dev && output.st_ino == errors.st_ino;
}

}  // namespace

void OutputQueue::print(Stream stream, std::string line) {
  const std::lock_guard lock(mutex_);
  if (bytes_ >= most_queued_bytes) {
    ++dropped_;
    return;
  }
  bytes_ += lines_.emplace_back(Line{stream, std::move(line)}).bytes();
  changed_.notify_one();
}

bool OutputQueue::is_backed_up() {
  const std::lock_guard lock(mutex_);
  return bytes_ >= backed_up_bytes;
}

void OutputQueue::finish() {
  {
    const std::lock_guard lock(mutex_);
    finishing_ = true;
  }
  changed_.notify_one();
  if (writer_.joinable()) writer_.join();
}

void OutputQueue::write_all() {
  // A write beyond `ulimit -f` is to fail, and not to kill the command and so the ranks.
  sigset_t too_large;
  sigemptyset(&too_large);
  sigaddset(&too_large, SIGXFSZ);
  ::pthread_sigmask(SIG_BLOCK, &too_large, nullptr);

  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return finishing_ || !lines_.empty(); });
    if (lines_.empty()) return;
    Line line = std::move(lines_.front());
    lines_.pop_front();
    bytes_ -= line.bytes();
    const std::size_t dropped = std::exchange(dropped_, 0);
    lock.unlock();
    const auto write = line.stream == Stream::output ? tools::print_line : tools::print_stderr_line;
    const int error = write(std::move(line.text));
    if (error != 0 && !failed_.exchange(true)) {
      tools::print_stderr_line("[manyworld] cannot write the output: " + detail::errno_text(error) +
                               "; the ranks go on, but lines are lost");
    }
    if (dropped != 0) {
      tools::print_stderr_line("[manyworld] dropped " + tools::count_of(dropped, "later line") +
                               ", since nobody read the output");
    }
    lock.lock();
  }
}

Output::Output() : queues_(streams_are_one_file() ? 1 : 2) {}

void Output::print(Stream stream, std::string line) {
  (stream == Stream::output ? queues_.front() : queues_.back()).print(stream, std::move(line));
}

bool Output::is_backed_up() { return std::ranges::any_of(queues_, &OutputQueue::is_backed_up); }

void Output::finish() {
  for (OutputQueue& queue : queues_) queue.finish();
}

bool Output::has_failed() const { return std::ranges::any_of(queues_, &OutputQueue::has_failed); }

}  // namespace manyworld::cli
