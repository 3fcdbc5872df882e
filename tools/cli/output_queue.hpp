// OutputQueue: prints the command's lines on a thread, so that a stalled reader holds up nothing.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <mutex>
#include <string>
#include <thread>

#include "process/process_set.hpp"

namespace manyworld::cli {

/// Lines keep their order, also across the two streams.
class OutputQueue {
 public:
  using Stream = tools::ProcessSet::Stream;

  OutputQueue() = default;
  OutputQueue(const OutputQueue&) = delete;
  OutputQueue& operator=(const OutputQueue&) = delete;
  ~OutputQueue() { finish(); }

  /// It never waits. Behind 64 MiB of unread lines it drops the line, and later says so.
  void print(Stream stream, std::string line);
  /// Whether so much is unread that the ranks should wait, as they would at a pipe.
  [[nodiscard]] bool is_backed_up();
  /// Waits until all is printed, or has been dropped because of an interrupt. Print no more then.
  void finish();
  /// Whether a line could not be written, as on a full disk. The first time, it says so.
  [[nodiscard]] bool has_failed() const { return failed_; }

 private:
  struct Line {
    Stream stream;
    std::string text;

    [[nodiscard]] std::size_t bytes() const noexcept { return sizeof(Line) + text.size(); }
  };

  void write_all();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Line> lines_;
  std::size_t bytes_ = 0;
  std::size_t dropped_ = 0;
  bool finishing_ = false;
  std::atomic<bool> failed_{false};
  std::thread writer_{[this] { write_all(); }};
};

/// A queue for each stream, or one for both if they have the same reader. Make it after
/// tools::Interrupts.
class Output {
 public:
  using Stream = OutputQueue::Stream;

  Output();

  void print(Stream stream, std::string line);
  [[nodiscard]] bool is_backed_up();
  void finish();
  [[nodiscard]] bool has_failed() const;

 private:
  /// The first is for standard output, and the last for standard error.
  std::deque<OutputQueue> queues_;
};

}  // namespace manyworld::cli
