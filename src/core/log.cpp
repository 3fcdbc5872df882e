// A manager's log: a bounded queue in front of a sink that may block.
#include "core/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <cstdlib>

#include "core/user_code.hpp"
#include "manyworld/spdlog.hpp"

namespace manyworld::detail {
namespace {

LogLevel level_from_environment() {
  const char* value = std::getenv("MANYWORLD_LOG");
  const std::string name = lowercase(trimmed(value == nullptr ? "" : value));
  if (name == "debug") return LogLevel::debug;
  if (name == "info") return LogLevel::info;
  if (name.empty() || name == "warning" || name == "warn") return LogLevel::warning;
  if (name == "error") return LogLevel::error;
  if (name == "off") return LogLevel::off;
  throw_error(Errc::invalid_argument, "MANYWORLD_LOG is ", quoted(name),
              "; choose one of debug, info, warning, error, off");
}

/// The queue is serial, so the sink needs no mutex, and has none for a fork to leave locked.
LogSink standard_error() {
  auto logger = std::make_shared<spdlog::logger>("manyworld",
                                                 std::make_shared<spdlog::sinks::stderr_sink_st>());
  logger->set_level(spdlog::level::trace);
  return spdlog_sink(std::move(logger));
}

}  // namespace

Log::Log(LogSink sink, std::optional<LogLevel> level, std::shared_ptr<Activity> activity)
    : level_(level ? *level : level_from_environment()),
      sink_(share_user_value(sink ? std::move(sink) : standard_error())),
      queue_(std::make_shared<SerialQueue>(std::move(activity), nullptr)) {}

void Log::enqueue(LogLevel level, std::string line) {
  if (queued_.fetch_add(1) >= max_queued_lines) {
    --queued_;
    ++dropped_;
    return;
  }
  queue_->post([self = shared_from_this(), level, line = std::move(line)] {
    const bool last = --self->queued_ == 0;
    (*self->sink_)(level, printable(line));
    if (const std::size_t dropped = last ? self->dropped_.exchange(0) : 0; dropped != 0) {
      (*self->sink_)(LogLevel::warning, cat(dropped, " log lines were dropped: the sink is slow"));
    }
  });
}

}  // namespace manyworld::detail
