// A session's channels, which open at first use.
#include "worlds/runtime/channels.hpp"

#include "worlds/runtime/session.hpp"

namespace manyworld::detail {

/// Passes a channel's news to its session, which it keeps alive while the channel may use its
/// memory.
class Channels::Host final : public ChannelHost {
 public:
  Host(Channels& channels, Route route)
      : session_(channels.session_.shared_from_this()), channels_(channels), route_(route) {}

  void send_control(ConstBytes note) override {
    while_live([&] {
      ByteWriter& body = session_->writer().begin(FrameType::channel, 0);
      body.put(route_);
      body.put_raw(note.data(), note.size());
      session_->writer().end();
    });
  }

  void connected() override {
    while_live([&] {
      channels_.entry_for(route_)->connected = true;
      if (route_ == session_->routes().gpu.route) session_->liveness().connected(Clock::now());
    });
  }

  void progressed(Direction direction) override {
    if (direction == Direction::incoming) while_live([&] { session_->note_transfer(); });
  }

  void finished(Direction direction, std::uint64_t id) override {
    while_live([&] {
      --channels_.transfers_;
      if (direction == Direction::incoming) return session_->inbound().on_transfer_finished(id);
      session_->outbound().on_transfer_finished(id);
    });
  }

  void failed(const std::exception& error) override {
    const auto* typed = dynamic_cast<const Exception*>(&error);
    session_->on_channel_failed(
        typed != nullptr ? typed->code() : Errc::peer_lost,
        cat("its ", to_string(route_), " channel failed: ", printable(error.what())));
  }

  void released() override {
    session_->with_lock([&] { session_->let_go(); });
  }

 private:
  template <class F>
  void while_live(F change) {
    session_->with_lock([&] {
      if (session_->live()) change();
    });
  }

  std::shared_ptr<Session> session_;
  Channels& channels_;
  Route route_;
};

Channels::Entry* Channels::entry_for(Route route) noexcept {
  const Routes& routes = session_.routes();
  if (route == routes.gpu.route) return &gpu_;
  return route == routes.host && route != routes.link ? &host_ : nullptr;
}

void Channels::prepare(Route route) {
  Entry* entry = entry_for(route);
  if (entry == nullptr || entry->channel) return;
  const Settings& settings = session_.context().settings;
  ChannelSetup setup;
  setup.host = std::make_shared<Host>(*this, route);
  setup.lower_rank = settings.options.rank < session_.rank();
  setup.local_host = session_.identity().local_host;
  setup.socket_directory = settings.options.socket_directory;
  setup.timeout = settings.timeout;
  entry->channel = session_.context().communicator.open(route, std::move(setup));
  if (entry == &gpu_) session_.liveness().connecting(Clock::now());
}

void Channels::prepare_all() {
  const Routes& routes = session_.routes();
  prepare(routes.host);
  if (routes.gpu.route) prepare(*routes.gpu.route);
}

bool Channels::start(Route route, Direction direction, std::uint64_t offer,
                     std::span<const Tensor> tensors) {
  Entry* entry = entry_for(route);
  if (entry == nullptr) return false;
  prepare(route);
  Transfer transfer{offer, {}};
  for (const Tensor& tensor : tensors) {
    if (tensor.nbytes() == 0) continue;
    transfer.pieces.emplace_back(static_cast<std::byte*>(tensor.data()), tensor.nbytes());
  }
  ++transfers_;
  entry->channel->start(direction, std::move(transfer));
  return true;
}

bool Channels::on_frame(ByteReader& body) {
  const auto route = body.get<Route>();
  prepare(route);
  const Entry* entry = entry_for(route);
  return entry != nullptr && entry->channel->on_control(body);
}

void Channels::abort() {
  for (Entry* entry : {&host_, &gpu_}) {
    if (entry->channel && !entry->channel->abort()) session_.hold();
    session_.retire(std::move(entry->channel));
  }
}

bool Channels::connected() const noexcept {
  const Routes& routes = session_.routes();
  return (routes.host == routes.link || host_.connected) && (!routes.gpu.route || gpu_.connected);
}

}  // namespace manyworld::detail
