// Action: what the dispatcher tells the leader to do.
#pragma once

#include <optional>
#include <vector>

#include "common.hpp"

namespace manyworld::serving {

struct Action {
  enum class Kind {
    run,      ///< Send `request` to `replica` as attempt `id`, with `route` and `run`.
    drop,     ///< Tell `replica` not to run attempt `id`. It answers even if there is none.
    recall,   ///< Ask `replica` to give attempt `id` back, if it has not begun it.
    allow,    ///< Let attempt `id` on `replica` yield until it has made `count` outputs.
    forget,   ///< Tell `replica` to free the conversation state `id`.
    link,     ///< Tell `replica` to connect to replica `id`.
    unlink,   ///< Tell `replica` that replica `id` is gone.
    dismiss,  ///< Let `replica` leave. It is forgotten.
    evict,    ///< Throw `replica` out, because of `error`. It is forgotten.
    fail,     ///< End `request` with `error`.
    compact,  ///< Merge the kept inputs of conversation `id`, and then call `on_compacted`.
    restore,  ///< Undo that merge.
    discard,  ///< The kept inputs of conversation `id` will never be needed.
  };

  struct Run {
    /// Counts from 1.
    int attempt = 1;
    /// For a step: the id of its conversation's state, and how many steps that state has seen.
    Id state = 0;
    std::uint64_t step = 0;
    /// Send the conversation's kept input number `step` in place of the request.
    bool replaying = false;
    /// It must not share a batch.
    bool unbatched = false;
    /// For a generation: how many outputs it may have made before it needs an `allow`.
    std::uint64_t allowed = 0;
  };

  Kind kind = Kind::run;
  Id replica = 0;
  Id id = 0;
  Id request = 0;
  std::vector<Id> route{};
  Error error{};
  Run run{};
  std::uint64_t count = 0;
};

}  // namespace manyworld::serving
