// The start of every outgoing connection: resolve the target, try each of its IP addresses, and
// find out whether what answers may be trusted.
#include "link/outgoing_exchange.hpp"

#include <cerrno>

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

/// The lookup is read again this often while dialling. A stale listing can lead to a frozen host or
/// a machine that is gone, and the world's timeout may be minutes.
constexpr Duration lookup_interval = 250ms;
/// A host lists several addresses. This limits the wait for one that cannot be reached from here.
constexpr Duration listed_connect_timeout = 2s;

}  // namespace

OutgoingExchange::OutgoingExchange(ControlLoop& loop, Resolver& resolver, DialTarget target)
    : Exchange(loop, target.security), resolver_(resolver), target_(std::move(target)) {}

void OutgoingExchange::start() {
  const std::weak_ptr weak = std::static_pointer_cast<OutgoingExchange>(shared_from_this());
  reply_ = std::make_shared<Resolver::Reply>([weak](const Resolution& resolution) {
    if (const auto self = weak.lock()) self->on_resolved(resolution);
  });
  if (target_.lookup) lookup_timer_.emplace(loop(), weakly(weak, &OutgoingExchange::look_up));
  look_up();
}

void OutgoingExchange::look_up() {
  if (!target_.lookup) return resolver_.look_up(target_.address.host, reply_);
  resolver_.run(
      target_.lookup->key(), [lookup = *target_.lookup] { return lookup.find(); }, reply_);
}

void OutgoingExchange::on_resolved(const Resolution& resolution) {
  if (lookup_timer_) lookup_timer_->arm(deadline_after(lookup_interval));
  const bool news = resolution.manager != 0 && resolution.manager != records_.manager;
  if (std::exchange(resolved_, true) && !news) return;
  if (news && target_.last_listing) *target_.last_listing = resolution;
  records_ = target_.last_listing ? *target_.last_listing : resolution;
  next_ = 0;
  failure_ = {RefusalCode::not_yet, resolution.failure};
  close();
  now_holds(0);
  pace(Pacer::Step::first, [this] { try_next(); });
}

void OutgoingExchange::try_next() {
  close();
  probe_.reset();
  while (next_ < records_.endpoints.size()) {
    const Endpoint& record = records_.endpoints[next_++];
    Fd fd = start_connecting(record.with_port(target_.address.port.value_or(record.port())));
    if (fd) {
      const Duration limit = target_.lookup ? listed_connect_timeout : target_.timeout;
      return open(std::move(fd), true, std::min(limit, target_.timeout));
    }
    if (failure_.text.empty()) failure_.text = located(errno_text(errno));
  }
  on_given_up(failure_);
}

std::string OutgoingExchange::located(const std::string& text) const {
  return target_.lookup && next_ != 0 ? cat(records_.endpoints[next_ - 1].text(), ": ", text)
                                      : text;
}

// The first address is the likeliest, so its failure is the one reported, unless a later address
// sends a refusal.
void OutgoingExchange::on_failure(const std::string& reason) {
  if (failure_.text.empty()) failure_.text = located(reason);
  try_next();
}

void OutgoingExchange::on_connected() {
  try {
    probe_.emplace(target_.socket_directory);
    now_holds(2);
  } catch (const Exception& error) {
    return fail(error.error().cause);
  }
  ask(Opening{.to_manager = records_.manager,
              .has_token = security().token_key.has_value(),
              .probe = probe_->name()});
}

void OutgoingExchange::on_invited() {
  try {
    const Locality locality = probe_->conclude(socket());
    if (const std::optional<std::string> objection = security().objection_to(locality.peer)) {
      const Refusal refusal{RefusalCode::unauthorized, *objection};
      if (send_unsealed(refusal)) refused(refusal);
      return;
    }
    probe_.reset();
    now_holds(1);
    allow(target_.timeout);
    secure(TlsSession::Side::dialer, locality);
  } catch (const Exception& error) {
    return fail(error.error().cause);
  }
  if (!sealed()) on_reached();
}

bool OutgoingExchange::ask(const HandshakePacket& packet) {
  allow(target_.timeout);
  return send(packet);
}

void OutgoingExchange::on_packet(HandshakePacket packet) {
  if (probe_) {
    on_answered();
    return std::holds_alternative<Invitation>(packet) ? on_invited() : on_unproven(packet);
  }
  if (auto* refusal = std::get_if<Refusal>(&packet)) return refused(std::move(*refusal));
  on_reply(std::move(packet));
}

// Before it is trusted, the other side may say why it will not talk. It may not claim that this
// member is evicted or replaced, which would close the world.
void OutgoingExchange::on_unproven(const HandshakePacket& packet) {
  const auto* refusal = std::get_if<Refusal>(&packet);
  if (refusal == nullptr) {
    if (!security().token_key) return fail("the handshake went out of order");
    return refused(
        {RefusalCode::unauthorized, cat("it did not prove that it knows the token", tls_remark())});
  }
  const RefusalCode code = refusal->code;
  const bool credible = code == RefusalCode::unauthorized || code == RefusalCode::wire_version ||
                        code == RefusalCode::unknown_world;
  refused({credible ? code : RefusalCode::not_yet, refusal->text});
}

void OutgoingExchange::refused(Refusal refusal) {
  close();
  if (probe_ && !probe_->directory_failure().empty() && refusal.code == RefusalCode::unauthorized) {
    refusal.text += cat(" (this side ", probe_->directory_failure(), ")");
  }
  probe_.reset();
  // Builds with another wire version publish no listings. So this listing is stale, and another
  // process has its port now.
  if (target_.lookup && refusal.code == RefusalCode::wire_version) {
    refusal.code = RefusalCode::unknown_world;
  }
  failure_ = {refusal.code, located(refusal.text)};
  if (failure_.code == RefusalCode::unknown_world) return try_next();
  on_given_up(failure_);
}

}  // namespace manyworld::detail
