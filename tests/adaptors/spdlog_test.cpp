// Tests that the library's log reaches a program's own spdlog logger unchanged.
#include "manyworld/spdlog.hpp"

#include <gtest/gtest.h>
#include <spdlog/sinks/base_sink.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "manyworld/manyworld.hpp"

namespace manyworld {
namespace {

using namespace std::chrono_literals;
using Line = std::pair<spdlog::level::level_enum, std::string>;

class Recorder final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  std::vector<Line> lines() {
    const std::lock_guard lock(mutex_);
    return lines_;
  }

  bool wait_for_text(const std::string& text) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, 30s, [&] {
      return std::any_of(lines_.begin(), lines_.end(), [&](const Line& line) {
        return line.second.find(text) != std::string::npos;
      });
    });
  }

 private:
  // NOLINTNEXTLINE(readability-identifier-naming): spdlog's name.
  void sink_it_(const spdlog::details::log_msg& message) override {
    lines_.emplace_back(message.level, std::string(message.payload.data(), message.payload.size()));
    changed_.notify_all();
  }
  void flush_() override {}  // NOLINT(readability-identifier-naming): spdlog's name.

  std::condition_variable changed_;
  std::vector<Line> lines_;
};

class SpdlogAdaptor : public testing::Test {
 protected:
  void SetUp() override { logger->set_level(spdlog::level::trace); }

  std::shared_ptr<Recorder> recorder = std::make_shared<Recorder>();
  std::shared_ptr<spdlog::logger> logger = std::make_shared<spdlog::logger>("app", recorder);
};

TEST_F(SpdlogAdaptor, KeepsEachLinesLevel) {
  const LogSink sink = spdlog_sink(logger);
  sink(LogLevel::debug, "d");
  sink(LogLevel::info, "i");
  sink(LogLevel::warning, "w");
  sink(LogLevel::error, "e");
  EXPECT_EQ(recorder->lines(), (std::vector<Line>{{spdlog::level::debug, "d"},
                                                  {spdlog::level::info, "i"},
                                                  {spdlog::level::warn, "w"},
                                                  {spdlog::level::err, "e"}}));
}

TEST_F(SpdlogAdaptor, TextIsNotAFormatString) {
  const std::string text = "{} {0:>9} { %s %n %v";
  spdlog_sink(logger)(LogLevel::info,
                      std::string_view(text + " and no more").substr(0, text.size()));
  EXPECT_EQ(recorder->lines(), (std::vector<Line>{{spdlog::level::info, text}}));
}

TEST_F(SpdlogAdaptor, FollowsTheLoggersLevelAndKeepsItAlive) {
  const LogSink sink = spdlog_sink(logger);
  logger->set_level(spdlog::level::err);
  logger.reset();
  sink(LogLevel::warning, "dropped");
  sink(LogLevel::error, "kept");
  EXPECT_EQ(recorder->lines(), (std::vector<Line>{{spdlog::level::err, "kept"}}));
}

TEST_F(SpdlogAdaptor, ConvertsLevelsBack) {
  for (const LogLevel level :
       {LogLevel::debug, LogLevel::info, LogLevel::warning, LogLevel::error, LogLevel::off}) {
    EXPECT_EQ(from_spdlog(to_spdlog(level)), level);
  }
  EXPECT_EQ(from_spdlog(spdlog::level::trace), LogLevel::debug);
  EXPECT_EQ(from_spdlog(spdlog::level::critical), LogLevel::off);
}

TEST_F(SpdlogAdaptor, RefusesANullLogger) { EXPECT_THROW(spdlog_sink(nullptr), Exception); }

TEST_F(SpdlogAdaptor, AManagerLogsThroughIt) {
  const std::string name = "braces{}%s";
  WorldManager host({.log = spdlog_sink(logger), .log_level = from_spdlog(logger->level())});
  WorldManager member({.log_level = LogLevel::off});
  const World world = host.join({.name = name, .size = 2, .address = "127.0.0.1:0"});
  member.join({.name = name, .rank = 1, .size = 2, .address = world.address()});
  world.wait_ready({.timeout = 30s}).wait().value();
  world.evict(1, "stuck on {0}").value();
  EXPECT_TRUE(recorder->wait_for_text(name));
  EXPECT_TRUE(recorder->wait_for_text("stuck on {0}"));
}

}  // namespace
}  // namespace manyworld
