// How a program receives the library's log.
#pragma once

#include <functional>
#include <string_view>

namespace manyworld {

enum class LogLevel { debug, info, warning, error, off };

/// Gets one line at a time, without control characters, on a worker thread. It may block: lines
/// then wait in a bounded queue, and those beyond it are counted and dropped.
using LogSink = std::function<void(LogLevel level, std::string_view line)>;

}  // namespace manyworld
