// Executor: calls the program's handler, and owns the conversation states and generators that it
// makes. It decides nothing: each Turn says what to do. Only the thread that runs the replica uses
// it, and under no lock.
#pragma once

#include <unordered_map>
#include <variant>
#include <vector>

#include "common.hpp"
#include "manyworld/serving/replica.hpp"

namespace manyworld::serving {

/// What a `run` call was given.
struct Program {
  std::variant<const Handler*, const GeneratorHandler*, const BatchHandler*, const AsyncHandler*>
      handler;
  bool borrow = false;
  /// `max_batch` or `concurrency`.
  std::size_t parallel = 1;
  Duration max_wait{};

  [[nodiscard]] bool is_async() const noexcept {
    return std::holds_alternative<const AsyncHandler*>(handler);
  }
};

/// One call of the handler or of a generator, and what to free before it. Its ids are this
/// replica's own.
struct Turn {
  struct Item {
    Id job = 0;
    /// Of its conversation, or 0.
    Id state = 0;
    Request request{};
  };

  std::vector<Id> closed_generators{};
  std::vector<Id> freed_states{};
  /// The job whose generator advances, or 0. Then there are no `items`.
  Id advanced = 0;
  std::vector<Item> items{};
};

/// What became of one job in a Turn.
struct Progress {
  enum class Kind {
    answer,
    generator,  ///< The handler has returned a generator, which has not begun.
    output,
    finished,
    failed,
    unhealthy,
    batch_failed,
  };

  Kind kind = Kind::answer;
  /// For a failure, the cause is its metadata.
  Message message{};

  static Progress failure(Kind kind, std::string cause) {
    return {kind, {.metadata = std::move(cause)}};
  }
  static Progress of(const Error& error);
  /// Of the exception that is being handled.
  static Progress of_thrown();
};

class Executor {
 public:
  /// Gives one Progress for each item, or for the generator. For an AsyncHandler it only frees, and
  /// gives the items their states.
  void run(const Program& program, Turn& turn, std::vector<Progress>& results);
  /// The first thing that `run` does. Doing it twice is harmless.
  void free(const Turn& turn);
  void clear() noexcept;
  [[nodiscard]] std::size_t states() const noexcept { return states_.size(); }

 private:
  Progress call(const Program& program, Turn::Item& item);
  static void call_batch(const BatchHandler& handler, Turn& turn, std::vector<Progress>& results);
  Progress advance(Id job);

  std::unordered_map<Id, std::shared_ptr<std::any>> states_;
  std::unordered_map<Id, Generator> generators_;
};

}  // namespace manyworld::serving
