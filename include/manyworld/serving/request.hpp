// Request: what a handler is given.
#pragma once

#include <any>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "manyworld/message.hpp"

namespace manyworld {

/// The caller's message at stage 0, and the previous stage's output at the others. A handler that
/// needs no more than that can take a Message.
struct Request : Message {
  Request() = default;
  Request(Message message) : Message(std::move(message)) {}

  /// Whether the answer is no longer wanted. It can turn true while the handler runs.
  [[nodiscard]] bool cancelled() const noexcept { return cancel_flag && *cancel_flag; }

  /// JSON text, the same at every stage.
  std::string params = "{}";
  /// The same at every stage and in every attempt. Leaders count from random numbers.
  std::uint64_t id = 0;
  /// 1, and one more each time that it is sent again.
  int attempt = 1;
  /// When the caller's `timeout` passes.
  std::optional<std::chrono::steady_clock::time_point> deadline{};
  /// What this replica keeps for the request's conversation. It starts empty, and is emptied when
  /// the conversation ends or moves. Outside a conversation it lasts for this request alone.
  std::shared_ptr<std::any> state{};
  /// It repeats a step that has succeeded before, to rebuild `state`. The caller gets no output.
  bool replaying = false;
  /// The outputs that the caller already has, when a generation resumes after a loss.
  std::vector<Message> delivered{};
  /// What `cancelled` reads.
  std::shared_ptr<const std::atomic<bool>> cancel_flag{};
};

}  // namespace manyworld
