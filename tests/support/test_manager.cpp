// Implements TestManager.
#include "support/test_manager.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <exception>
#include <iostream>
#include <mutex>
#include <utility>

#include "support/gpus.hpp"

namespace manyworld::test {

/// Shared with the callbacks, which a closing manager may leave behind.
struct TestManager::Record {
  struct Line {
    LogLevel level;
    std::string text;
  };

  std::mutex mutex;
  std::vector<Event> events;
  std::vector<Line> log;
  bool recording = true;

  void add(const Event& event) {
    const std::lock_guard lock(mutex);
    if (recording) events.push_back(event);
  }

  void add(LogLevel level, std::string_view text) {
    const std::lock_guard lock(mutex);
    log.push_back({level, std::string(text)});
  }
};

TestManager::TestManager(std::function<void(const Event&)> on_event)
    : record_(std::make_shared<Record>()),
      manager_({.on_event =
                    [record = record_, next = std::move(on_event)](const Event& event) {
                      record->add(event);
                      if (next) next(event);
                    },
                .log = [record = record_](LogLevel level,
                                          std::string_view line) { record->add(level, line); },
                .log_level = LogLevel::info}) {}

TestManager::~TestManager() {
  (void)manager_.close(200ms);
  std::vector<Event>
      events;  // Taken out to break a cycle: events hold worlds, whose callbacks hold them.
  const std::lock_guard lock(record_->mutex);
  record_->recording = false;
  events.swap(record_->events);
  if (::testing::Test::HasFailure() || std::uncaught_exceptions() > 0) {
    std::cerr << "The log of one manager:\n";
    for (const Record::Line& line : record_->log) std::cerr << "  " << line.text << '\n';
  }
}

World TestManager::join(WorldOptions options, int rank) {
  options.rank = rank;
  return worlds_.emplace_back(options.backend == Backend::nccl
                                  ? join_as_nccl_rank(manager_, options)
                                  : manager_.join(options));
}

std::vector<EventKind> TestManager::event_kinds() const {
  const std::lock_guard lock(record_->mutex);
  std::vector<EventKind> kinds(record_->events.size());
  std::ranges::transform(record_->events, kinds.begin(), &Event::kind);
  return kinds;
}

std::size_t TestManager::count(EventKind kind) const {
  return static_cast<std::size_t>(std::ranges::count(event_kinds(), kind));
}

Event TestManager::await(EventKind kind, std::size_t nth, Where where) const {
  until([&] { return count(kind) >= nth; }, where);
  const std::lock_guard lock(record_->mutex);
  return *std::ranges::find_if(
      record_->events, [&](const Event& event) { return event.kind == kind && --nth == 0; });
}

std::size_t TestManager::warnings(std::string_view text) const {
  const std::lock_guard lock(record_->mutex);
  return static_cast<std::size_t>(std::ranges::count_if(record_->log, [&](const auto& line) {
    return line.level >= LogLevel::warning && line.text.find(text) != std::string::npos;
  }));
}

}  // namespace manyworld::test
