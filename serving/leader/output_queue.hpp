// OutputQueue: a generation's outputs, between the leader that gets them and the caller.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <utility>

#include "common.hpp"
#include "manyworld/promise.hpp"

namespace manyworld::serving {

/// The leader's mutex guards it. It outlives its request, so that outputs can be read after the
/// generator has ended, or the pool has closed.
class OutputQueue {
 public:
  explicit OutputQueue(Id id) noexcept : request(id) {}

  void push(Message output) {
    unread_.push_back(std::move(output));
    waits_.end_all();
  }

  void end(Result<void> result) noexcept {
    if (!end_) end_ = std::move(result);
    waits_.end_all();
  }

  /// Ends it with `cancelled`, unless all has been read. Returns what was unread.
  std::list<Message> cancel(Error cancelled) noexcept {
    if (!unread_.empty()) end_.reset();
    end(std::move(cancelled));
    return std::exchange(unread_, {});
  }

  /// As Generation::try_next.
  std::optional<Result<std::optional<Message>>> pop() {
    if (!unread_.empty()) {
      std::optional<Message> output = std::move(unread_.front());
      unread_.pop_front();
      return output;
    }
    if (!end_) return std::nullopt;
    if (!*end_) return end_->error();
    return std::optional<Message>();
  }

  /// `id` is for `cancel_wait`.
  void add_wait(Id id, Promise<void> promise) {
    if (unread_.empty() && !end_) {
      waits_.promises.emplace(id, std::move(promise));
    } else {
      promise.set({});
    }
  }

  void cancel_wait(Id id, Error cancelled) noexcept {
    if (const auto entry = waits_.promises.extract(id)) entry.mapped().set(std::move(cancelled));
  }

  const Id request;

 private:
  struct Waits {
    void end_all() noexcept {
      for (const auto& [id, promise] : promises) promise.set({});
      promises.clear();
    }
    std::map<Id, Promise<void>> promises;
  };

  std::list<Message> unread_;
  std::optional<Result<void>> end_;
  Waits waits_;
};

}  // namespace manyworld::serving
