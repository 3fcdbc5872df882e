// Gives Gloo a connection that is already made, in place of one that it would accept itself.
#pragma once

#include <gloo/transport/context.h>
#include <gloo/transport/device.h>

#include <exception>
#include <functional>

#include "channel/gloo/meeting.hpp"

namespace manyworld::detail {

/// Tells how far a pair's transfers are, which Gloo itself tells only to a thread that blocks. It
/// is for a user that posts on the device's thread, and gives each transfer a slot of its own.
struct PairProgress {
  /// The user counts these up before it posts, and the pair counts them down.
  std::size_t unfinished_sends = 0;
  std::size_t unfinished_receives = 0;
  /// Set once the pair has closed.
  std::exception_ptr failure;
  /// Called after the pair has changed one of those. Its lock is held, so this must not post.
  std::function<void()> on_change;
};

/// Makes the context's pair for `peer`, connected through `socket`. The device and the context are
/// those of Gloo's TCP transport. It waits for the device's thread, and throws std::exception.
/// `progress` must outlive the context.
void adopt_connection(gloo::transport::Device& device, gloo::transport::Context& context, int peer,
                      OwnedSocket socket, PairProgress* progress = nullptr);

}  // namespace manyworld::detail
