// Trailer: what the leader and the replicas tell each other. It is appended to a message's
// metadata.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common.hpp"
#include "manyworld/message.hpp"
#include "manyworld/work.hpp"

namespace manyworld::serving {

/// The name of each world between the leader and a replica starts with this.
inline constexpr std::string_view replica_prefix = "replica/";

/// The name of such a world, from the replica's own name, which may be empty, and a random number.
std::string world_name_for(const std::string& replica_name, Id random);
/// The replica's own name, or the world's if it has none.
std::string replica_name_in(const std::string& world_name);

/// The longest cause of a failure that is passed on.
inline constexpr std::size_t max_cause_bytes = 4096;

struct Trailer {
  /// "Text" is the metadata that is left in front of the trailer.
  enum class Kind : std::uint64_t {
    // To a replica.
    welcome,  ///< A session has begun. `number` stages; the text is where the replica is seen.
    run,      ///< Run attempt `id`, and pass it on along `route`. `number` is the user's tag.
    drop,     ///< Do not run attempt `id`.
    link,     ///< Connect to replica `id` of the next stage, at the address in the text.
    unlink,   ///< Replica `id` is gone.
    dismiss,  ///< Nothing depends on this draining replica any more.
    // To the leader.
    ready,   ///< This is replica `id` of stage `number`, which listens at the address in the text.
    linked,  ///< There is a session with replica `id`.
    unlinked,  ///< That session has ended, for the reason in the text.
    draining,
    started,  ///< Its handler begins attempt `id`. Stage 0, which runs them in order, does not say.
    // To the leader, as a replica's final report on attempt `id`.
    passed,   ///< It has been sent to the next stage.
    result,   ///< `number` is the user's tag.
    failed,   ///< `number` is the Errc, and the text the cause.
    dropped,  ///< It was called off, or the link that it needed has been reported as `unlinked`.
  };

  Kind kind = Kind::welcome;
  Id id = 0;
  std::uint64_t number = 0;
  /// A replica for each stage.
  std::vector<Id> route{};
};

/// All messages with a trailer have the same tag, so that they keep their order.
Work<void> send(const Peer& to, const Trailer& trailer, std::string text = {},
                const TensorList& tensors = {}, Stream stream = {});

/// Takes the trailer off the metadata. Empty if the sender does not speak this version.
std::optional<Trailer> take_trailer(Message& message);

/// Whether a send failed because of its session, and not because of its message.
bool is_loss(const Error& error);

}  // namespace manyworld::serving
