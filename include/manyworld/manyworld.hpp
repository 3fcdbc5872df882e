// The whole API, except for the opt-in adaptors asio.hpp and spdlog.hpp.
#pragma once

#include "manyworld/backend.hpp"
#include "manyworld/dtype.hpp"
#include "manyworld/error.hpp"
#include "manyworld/event.hpp"
#include "manyworld/gpu.hpp"
#include "manyworld/inbox.hpp"
#include "manyworld/log.hpp"
#include "manyworld/manager.hpp"
#include "manyworld/message.hpp"
#include "manyworld/options.hpp"
#include "manyworld/peer.hpp"
#include "manyworld/result.hpp"
#include "manyworld/status.hpp"
#include "manyworld/tensor.hpp"
#include "manyworld/work.hpp"
#include "manyworld/world.hpp"
