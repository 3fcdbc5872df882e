// A manager's log: a bounded queue in front of a sink that may block.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "core/text.hpp"
#include "core/workers.hpp"
#include "manyworld/log.hpp"

namespace manyworld::detail {

class Log : public std::enable_shared_from_this<Log> {
 public:
  /// Throws Exception if MANYWORLD_LOG is needed and is not a level.
  Log(LogSink sink, std::optional<LogLevel> level, std::shared_ptr<Activity> activity);

  /// Never blocks.
  template <class... Parts>
  void write(LogLevel level, const Parts&... parts) {
    if (level >= level_) enqueue(level, cat(parts...));
  }

 private:
  static constexpr std::size_t max_queued_lines = 1024;

  void enqueue(LogLevel level, std::string line);

  LogLevel level_;
  std::shared_ptr<const LogSink> sink_;
  std::shared_ptr<SerialQueue> queue_;
  std::atomic<std::size_t> queued_{0};
  std::atomic<std::size_t> dropped_{0};
};

}  // namespace manyworld::detail
