// A channel around NCCL's that hands it many small pieces as one.
#pragma once

#include <functional>
#include <memory>

#include "channel/channel.hpp"
#include "gpu/gpu.hpp"

namespace manyworld::detail {

/// `open` makes the inner channel, which finishes the transfers of each direction in order.
std::shared_ptr<Channel> make_packing_channel(
    ChannelSetup setup, const Gpu& gpu,
    const std::function<std::shared_ptr<Channel>(ChannelSetup)>& open);

}  // namespace manyworld::detail
