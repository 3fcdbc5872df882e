// TestManager: a manager in the test's own process that records its events and its log.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "support/wait.hpp"

namespace manyworld::test {

class TestManager {
 public:
  /// `on_event` runs after the event has been recorded.
  explicit TestManager(std::function<void(const Event&)> on_event = {});
  TestManager(const TestManager&) = delete;
  TestManager& operator=(const TestManager&) = delete;
  /// Closes without waiting long for unfinished sends, and prints the log if the test has failed.
  ~TestManager();

  [[nodiscard]] WorldManager& manager() { return manager_; }

  /// Joins with `options` as `rank`. With the backend `nccl`, see `join_as_nccl_rank`.
  World join(WorldOptions options, int rank);
  /// The worlds that `join` returned.
  [[nodiscard]] const std::vector<World>& worlds() const { return worlds_; }

  [[nodiscard]] std::vector<EventKind> event_kinds() const;
  [[nodiscard]] std::size_t count(EventKind kind) const;
  /// Waits for the `nth` event of a kind, counting from 1.
  Event await(EventKind kind, std::size_t nth = 1, Where where = Where::here()) const;

  /// How many warnings and errors have been logged that contain `text`.
  [[nodiscard]] std::size_t warnings(std::string_view text = {}) const;

 private:
  struct Record;
  std::shared_ptr<Record> record_;
  WorldManager manager_;
  std::vector<World> worlds_;
};

}  // namespace manyworld::test
