// Gives Gloo a connection that is already made, in place of one that it would accept itself.
#pragma once

#include <gloo/transport/context.h>
#include <gloo/transport/device.h>

#include "channel/gloo/meeting.hpp"

namespace manyworld::detail {

/// Makes the context's pair for `peer`, connected through `socket`. The device and the context are
/// those of Gloo's TCP transport. It waits for the device's thread, and throws std::exception.
void adopt_connection(gloo::transport::Device& device, gloo::transport::Context& context, int peer,
                      OwnedSocket socket);

}  // namespace manyworld::detail
