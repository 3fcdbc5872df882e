// Communicator: a world's channels, and the choice of route for each payload.
#include "channel/communicator.hpp"

#include <array>

#include "channel/module.hpp"
#include "core/text.hpp"
#include "core/workers.hpp"

namespace manyworld::detail {
namespace {

/// The backends that have a channel. A route's name is its module's.
constexpr std::array channel_routes{
    std::pair{Backend::gloo, Route::gloo},
};

}  // namespace

Communicator::Communicator(Backend backend, std::size_t inline_limit)
    : inline_limit_(inline_limit) {
  for (const auto& [owner, route] : channel_routes) {
    if (owner != backend) continue;
    channel_ = route;
    module_ = &load_channel_module(to_string(route));
    factory_ = module_->make_factory();
  }
}

std::string Communicator::reason() const {
  if (!channel_) return {};
  return cat(to_string(*channel_), " carries payloads above ", inline_limit_,
             " bytes, as the backend asks");
}

std::shared_ptr<Channel> Communicator::open(ChannelSetup setup) const {
  setup.run_on_worker = run_on_worker;
  return factory_->open(std::move(setup));
}

Communicator Communicator::fresh() const {
  Communicator copy = *this;
  if (module_ != nullptr) copy.factory_ = module_->make_factory();
  return copy;
}

}  // namespace manyworld::detail
