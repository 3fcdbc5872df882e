// Trailer: what the leader and the replicas tell each other. It is appended to a message's
// metadata.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common.hpp"
#include "manyworld/detail/serving_worlds.hpp"
#include "manyworld/message.hpp"
#include "manyworld/work.hpp"
#include "manyworld/world.hpp"

namespace manyworld::serving {

/// The name of each world between the leader and a replica starts with this.
inline constexpr std::string_view replica_prefix = detail::replica_world_prefix;

/// The name of such a world, from the replica's own name and a random number.
std::string world_name_for(const std::string& replica_name, Id random);
/// The replica's own name, or the world's if it has none.
std::string replica_name_in(const std::string& world_name);

/// The longest cause of a failure that is passed on.
inline constexpr std::size_t max_cause_bytes = 4096;
/// The most ids in the `ids` of a `forget` or a `busy`, which fit the least `max_metadata_bytes`.
inline constexpr std::size_t max_listed_ids = 512;

/// What travels with an attempt from stage to stage.
struct RunDetails {
  Id request = 0;
  int attempt = 1;
  /// For a step: the id of its conversation's state, and how many steps that state must have seen.
  Id state = 0;
  std::uint64_t step = 0;
  bool replaying = false;
  bool unbatched = false;
  /// Not zero for a generation: how many outputs it may have made, `delivered` included, before it
  /// needs an `allow`.
  std::uint64_t allowed = 0;
  /// From the moment of sending. The largest value means no limit.
  Duration time_left = Duration::max();
  std::string params{};
  std::vector<Message> delivered{};
};

/// How long the call of the handler took that a final report comes from.
struct CallTiming {
  Duration handler_time{};
  /// Only one of a call's reports to each leader has it, and the others have 0.
  std::size_t batch_size = 0;
};

struct Trailer {
  /// "Text" is the metadata that is left in front of the trailer.
  enum class Kind : std::uint8_t {
    // To a replica.
    welcome,  ///< A session has begun. `number` stages; the text is where the replica is seen.
    run,      ///< Run attempt `id`, and pass it on along the route in `ids`.
    drop,     ///< Do not run attempt `id`, or stop it.
    recall,   ///< Give attempt `id` back, unless it has begun.
    allow,    ///< Attempt `id` may yield until it has made `number` outputs.
    forget,   ///< Free the conversation states `ids`.
    link,     ///< Connect to replica `id` of the next stage, at the address in the text.
    unlink,   ///< Replica `id` is gone.
    dismiss,  ///< Nothing depends on this draining replica any more.
    // To the leader.
    ready,     ///< This is replica `id` with `traits`, which listens at the address in the text.
    linked,    ///< There is a session with replica `id`.
    unlinked,  ///< That session has ended, for the reason in the text.
    draining,
    started,  ///< Its handler begins attempt `id`. A stage 0 that runs them in order does not say.
    busy,     ///< Its handler has had the attempts `ids` for a while. As Dispatcher::on_busy.
    kept,     ///< It does not give attempt `id` back.
    output,   ///< Output `number` of generation `id`, counted from 0.
    // To the leader, as a replica's final report on attempt `id`.
    passed,        ///< It has been sent to the next stage.
    result,        ///< The answer, after `number` outputs.
    finished,      ///< The generator has ended after `number` outputs.
    failed,        ///< `number` is the Errc, and the text the cause.
    unhealthy,     ///< The text is the cause.
    batch_failed,  ///< The text is the cause.
    recalled,      ///< It is given back. Beyond stage 0 this is the `run` that came.
    dropped,       ///< It was called off, or the link that it needed has been `unlinked`.
  };

  Kind kind = Kind::welcome;
  Id id = 0;
  std::uint64_t number = 0;
  std::vector<Id> ids{};
  CallTiming timing{};
  /// For `run` and `recalled`.
  RunDetails run{};
  /// For `ready`.
  ReplicaTraits traits{};
  /// For `welcome`.
  Duration handler_timeout{};
};

/// All messages with a trailer have the same tag, so that they keep their order. The tag and the
/// names of `message` travel in the trailer.
Work<void> send(const Peer& to, const Trailer& trailer, const Message& message, Stream stream = {});
/// The same with only a text, and no Work to wait for.
void tell(const Peer& to, const Trailer& trailer, std::string text = {});

/// Leaves one of serving's own worlds. The leader runs again what that cuts off, so it is not
/// logged.
void leave_quietly(const World& world, Duration timeout = {});

/// Takes the trailer off, which leaves the message that was given to `send`. Empty if the sender
/// does not speak this version.
std::optional<Trailer> take_trailer(Message& message);

/// Whether a send failed because of its session, and not because of its message.
bool is_loss(const Error& error);

}  // namespace manyworld::serving
