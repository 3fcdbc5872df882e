// History: the inputs of a conversation's steps, which the leader keeps to replay them.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "manyworld/copier.hpp"
#include "manyworld/serving/request.hpp"

namespace manyworld::serving {

struct KeptInput {
  Message message;
  std::string params;
};

using Compactor = std::function<Message(std::vector<Request>)>;

struct History {
  std::vector<KeptInput> inputs{};
  /// What `compact` has replaced, until a step shows that the handlers can take its result.
  std::vector<KeptInput> unmerged{};
  /// Null if there is none. It is the program's, so it is neither copied nor dropped under a lock.
  std::shared_ptr<const Compactor> compact{};

  /// What `inputs` count towards `max_replay_bytes`.
  [[nodiscard]] std::size_t bytes() const noexcept;
};

/// Runs `compact` on copies of `inputs`, so that nothing it does can spoil them. Throws what it
/// throws, and Exception if its result could not be sent.
KeptInput compacted(const Compactor& compact, const std::vector<KeptInput>& inputs,
                    const TensorCopier& copier, std::size_t max_message_bytes);

}  // namespace manyworld::serving
