// Opt-in: sends the library's log to the program's own spdlog logger.
#pragma once

#include <spdlog/logger.h>

#include <memory>
#include <string_view>
#include <utility>

#include "manyworld/error.hpp"
#include "manyworld/log.hpp"

namespace manyworld {

constexpr spdlog::level::level_enum to_spdlog(LogLevel level) noexcept {
  switch (level) {
    case LogLevel::debug:
      return spdlog::level::debug;
    case LogLevel::info:
      return spdlog::level::info;
    case LogLevel::warning:
      return spdlog::level::warn;
    case LogLevel::error:
      return spdlog::level::err;
    case LogLevel::off:
      break;
  }
  return spdlog::level::off;
}

/// The ManagerOptions::log_level that lets through what a logger at `level` keeps.
constexpr LogLevel from_spdlog(spdlog::level::level_enum level) noexcept {
  if (level <= spdlog::level::debug) return LogLevel::debug;
  if (level == spdlog::level::info) return LogLevel::info;
  if (level == spdlog::level::warn) return LogLevel::warning;
  return level == spdlog::level::err ? LogLevel::error : LogLevel::off;
}

/// A sink for ManagerOptions::log that shares ownership of `logger`. Lines come from a worker
/// thread, so the logger's sinks must be the thread-safe `_mt` kind. A line is never read as a
/// format string. Throws Exception if `logger` is null.
///
///     WorldManager manager({.log = spdlog_sink(log), .log_level = from_spdlog(log->level())});
inline LogSink spdlog_sink(std::shared_ptr<spdlog::logger> logger) {
  if (!logger) {
    throw Exception({.code = Errc::invalid_argument, .cause = "spdlog_sink needs a logger"});
  }
  return [target = std::move(logger)](LogLevel level, std::string_view line) {
    target->log(spdlog::source_loc{}, to_spdlog(level),
                spdlog::string_view_t(line.data(), line.size()));
  };
}

}  // namespace manyworld
