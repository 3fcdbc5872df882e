// A session's channels, which open at first use.
#include "worlds/runtime/channels.hpp"

#include "worlds/runtime/session.hpp"

namespace manyworld::detail {
namespace {

/// Passes a channel's news to its session, which it keeps alive while the channel may use its
/// memory.
class SessionAsHost final : public ChannelHost {
 public:
  SessionAsHost(std::shared_ptr<Session> session, ChannelId id)
      : session_(std::move(session)), id_(id) {}

  void send_control(ConstBytes bytes) override { session_->send_channel_control(id_, bytes); }
  void connected() override { session_->on_channel_connected(id_); }
  void postponed() override { session_->on_channel_postponed(id_); }
  void progressed(Direction direction) override {
    if (direction == Direction::incoming) session_->on_channel_progressed();
  }
  void finished(Direction direction, std::uint64_t id) override {
    session_->on_channel_finished(direction, id);
  }
  void failed(const std::exception& error) override {
    const auto* typed = dynamic_cast<const Exception*>(&error);
    session_->on_channel_failed(
        id_, typed != nullptr ? typed->code() : Errc::peer_lost,
        cat("its ", to_string(id_.route), " channel failed: ", printable(error.what())));
  }
  void released() override { session_->on_channel_released(); }

 private:
  std::shared_ptr<Session> session_;
  ChannelId id_;
};

}  // namespace

Channels::Entry* Channels::entry_for(Route route) noexcept {
  if (route == routes_.gpu) return &gpu_;
  return route == routes_.host && route != routes_.link ? &host_ : nullptr;
}

bool Channels::open(Session& session, Route route) {
  Entry* entry = entry_for(route);
  if (entry == nullptr || entry->channel) return false;
  const Settings& settings = session.context().settings;
  ChannelSetup setup;
  setup.host = std::make_shared<SessionAsHost>(session.shared_from_this(), id_of(route));
  setup.lower_rank = settings.options.rank < session.rank();
  setup.local_host = session.identity().local_host;
  setup.socket_directory = settings.options.socket_directory;
  setup.timeout = settings.timeout;
  entry->channel = session.context().communicator.open(route, std::move(setup));
  return true;
}

void Channels::start(const ChannelTransfer& transfer) {
  Transfer pieces{transfer.offer, {}};
  for (const Tensor& tensor : transfer.tensors) {
    if (tensor.nbytes() == 0) continue;
    pieces.pieces.emplace_back(static_cast<std::byte*>(tensor.data()), tensor.nbytes());
  }
  ++transfers_;
  entry_for(transfer.route)
      ->channel->start(transfer.incoming ? Direction::incoming : Direction::outgoing,
                       std::move(pieces));
}

bool Channels::deliver(Route route, ByteReader& body) {
  const Entry* entry = entry_for(route);
  return entry != nullptr && entry->channel && entry->channel->on_control(body);
}

int Channels::abort(const std::shared_ptr<Context>& context) {
  int using_memory = abort(routes_.host, context) ? 1 : 0;
  if (routes_.gpu && abort(*routes_.gpu, context)) ++using_memory;
  return using_memory;
}

bool Channels::abort(Route route, const std::shared_ptr<Context>& context) {
  Entry* entry = entry_for(route);
  if (entry == nullptr || !entry->channel) return false;
  const bool using_memory = !entry->channel->abort();
  Context::retire(context, std::exchange(*entry, {}).channel);
  return using_memory;
}

void Channels::use_routes(const PayloadRoutes& routes, bool gpu_on_trial) {
  routes_ = routes;
  if (gpu_on_trial) trial_.emplace();
}

void Channels::describe(PeerStatus& status) const {
  const bool staged_for_now = trial_ && !trial_->passed();
  if (staged_for_now && trial_->failure().empty()) {
    status.gpu_route_reason += "; staged through host memory until it has connected";
  } else if (staged_for_now) {
    status.gpu_route.reset();
    status.gpu_route_reason = "staged through host memory: " + trial_->failure();
  }
  status.channels_connected = (routes_.host == routes_.link || host_.connected) &&
                              (!status.gpu_route || (gpu_.connected && !staged_for_now));
}

}  // namespace manyworld::detail
