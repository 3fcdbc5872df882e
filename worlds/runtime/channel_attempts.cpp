// ChannelAttempts: how the two sides of a session get a channel connected, or give it up.
#include "worlds/runtime/channel_attempts.hpp"

#include "worlds/runtime/session.hpp"

namespace manyworld::detail {

void ChannelAttempts::start(Route route) {
  ChannelTrial* trial = channels_.trial_of(route);
  if (trial != nullptr && !trial->may_start(Clock::now())) return;
  if (!core_.live() || !channels_.open(session_, route)) return;
  if (trial != nullptr) {
    trial->start(Clock::now());
  } else if (route == session_.routes().gpu.route) {
    liveness_.connecting(Clock::now());
  }
}

void ChannelAttempts::tell_peer(ChannelId id, News news, ConstBytes rest) {
  core_.queue_frame(FrameType::channel, [&](ByteWriter& body) {
    body.put(id.route, id.attempt, news);
    if (!rest.empty()) body.put_raw(rest.data(), rest.size());
  });
}

bool ChannelAttempts::on_frame(ByteReader& body) {
  const ChannelId id{body.get<Route>(), body.get<std::uint8_t>()};
  const auto news = body.get<News>();
  // The peer may not have heard yet that this side has given an attempt up.
  if (!body.ok() || !is_current(id)) return id.attempt < channels_.id_of(id.route).attempt;
  ChannelTrial* trial = channels_.trial_of(id.route);
  switch (news) {
    case News::control:
      if (trial != nullptr) trial->on_peer_started();
      start(id.route);
      return channels_.deliver(id.route, body);
    case News::connected:
      return trial != nullptr && trial->on_peer_connected();
    case News::gave_up:
      if (trial == nullptr || !trial->peer_may_give_up()) return false;
      on_given_up(id.route, "for the peer, " + printable(body.text()));
      return true;
  }
  return false;
}

void ChannelAttempts::review(TimePoint now) {
  const std::optional<Route> route = session_.routes().gpu.route;
  if (!core_.live() || !route) return;
  const ChannelTrial* trial = channels_.trial_of(*route);
  if (trial == nullptr || !trial->overdue(now)) return;
  give_up(*route, cat("its ", to_string(*route), " channel did not connect in ",
                      Duration(ChannelTrial::connect_limit)));
}

void ChannelAttempts::on_connected(ChannelId id) {
  if (!is_current(id)) return;
  channels_.on_connected(id.route);
  if (ChannelTrial* trial = channels_.trial_of(id.route)) {
    trial->on_connected();
    tell_peer(id, News::connected);
  } else if (id.route == session_.routes().gpu.route) {
    liveness_.connected(Clock::now());
  }
}

void ChannelAttempts::on_postponed(ChannelId id) {
  if (!is_current(id)) return;
  if (ChannelTrial* trial = channels_.trial_of(id.route)) {
    trial->postpone(Clock::now());
  } else {
    liveness_.connecting(Clock::now());
  }
}

void ChannelAttempts::on_failed(ChannelId id, Errc code, const std::string& cause) {
  if (!is_current(id)) return;
  const ChannelTrial* trial = channels_.trial_of(id.route);
  if (trial != nullptr && trial->may_give_up()) return give_up(id.route, cause);
  if (code == Errc::resource_exhausted) {
    const int rank = session_.rank();
    core_.end(context_->error(code, rank, "rank ", rank, " is cut off: ", cause));
  }
  core_.lose(cause);
}

void ChannelAttempts::give_up(Route route, const std::string& why) {
  constexpr std::size_t max_reason_bytes = 512;
  ByteWriter reason;
  reason.put(std::string_view(why).substr(0, max_reason_bytes));
  tell_peer(channels_.id_of(route), News::gave_up, reason.bytes());
  on_given_up(route, why);
}

void ChannelAttempts::on_given_up(Route route, const std::string& why) {
  if (channels_.abort(route, context_)) core_.hold();
  const std::optional<Duration> pause = channels_.trial_of(route)->fail(why, Clock::now());
  context_->write_log(LogLevel::warning, "GPU tensors for rank ", session_.rank(),
                      " are staged through host memory: ", why, "; NCCL_DEBUG=WARN shows more; ",
                      pause ? cat("a send after ", *pause, " tries NCCL again")
                            : "this session will not try NCCL again");
}

}  // namespace manyworld::detail
