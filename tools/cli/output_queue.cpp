// Queues lines, and writes them.
#include "cli/output_queue.hpp"

#include <utility>

#include "process/output.hpp"
#include "text/format.hpp"

namespace manyworld::cli {
namespace {

constexpr std::size_t backed_up_bytes = std::size_t{1} << 20U;
/// Only the command's own lines and those of ended ranks come on top of `backed_up_bytes`.
constexpr std::size_t most_queued_bytes = std::size_t{64} << 20U;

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
    write(std::move(line.text));
    if (dropped != 0) {
      tools::print_stderr_line("[manyworld] dropped " + tools::count_of(dropped, "later line") +
                               ", since nobody read the output");
    }
    lock.lock();
  }
}

}  // namespace manyworld::cli
