// The start of every outgoing connection: find the records, try each, and prove the token.
#include "link/call.hpp"

#include <cerrno>

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

/// A stale listing can lead to a frozen host or a machine that is gone. It must not hold a member
/// up for the world's timeout, which may be minutes.
constexpr Duration second_look_interval = 250ms;
/// Nor must one of the host's addresses that cannot be reached from here.
constexpr Duration listed_connect_timeout = 2s;

}  // namespace

Call::Call(ControlLoop& loop, Resolver& resolver, Callee callee)
    : Exchange(loop), resolver_(resolver), callee_(std::move(callee)) {}

void Call::start() {
  const std::weak_ptr weak = std::static_pointer_cast<Call>(shared_from_this());
  reply_ = std::make_shared<Resolver::Reply>([weak](const Resolution& resolution) {
    if (const auto self = weak.lock()) self->on_resolved(resolution);
  });
  if (callee_.lookup) second_look_.emplace(loop(), weakly(weak, &Call::look_up));
  look_up();
}

void Call::look_up() {
  if (!callee_.lookup) return resolver_.look_up(callee_.address.host, reply_);
  resolver_.run(
      callee_.lookup->key(), [lookup = *callee_.lookup] { return lookup.find(); }, reply_);
}

void Call::on_resolved(const Resolution& resolution) {
  if (second_look_) second_look_->arm(deadline_after(second_look_interval));
  const bool news = resolution.manager != 0 && resolution.manager != records_.manager;
  if (std::exchange(resolved_, true) && !news) return;
  if (news && callee_.last_listing) *callee_.last_listing = resolution;
  records_ = callee_.last_listing ? *callee_.last_listing : resolution;
  next_ = 0;
  failure_ = {RefusalCode::not_yet, resolution.failure};
  try_next();
}

void Call::try_next() {
  close();
  reached_ = false;
  while (next_ < records_.endpoints.size()) {
    const Endpoint& record = records_.endpoints[next_++];
    Fd fd = start_connecting(record.with_port(callee_.address.port.value_or(record.port())));
    if (fd) {
      const Duration limit = callee_.lookup ? listed_connect_timeout : callee_.timeout;
      return open(std::move(fd), true, std::min(limit, callee_.timeout));
    }
    if (failure_.text.empty()) failure_.text = located(errno_text(errno));
  }
  on_given_up(failure_);
}

std::string Call::located(const std::string& text) const {
  return callee_.lookup ? cat(records_.endpoints[next_ - 1].text(), ": ", text) : text;
}

// The first record's failure is kept, as it is the likeliest, unless a later one was refused.
void Call::on_failure(const std::string& reason) {
  if (failure_.text.empty()) failure_.text = located(reason);
  try_next();
}

void Call::on_connected() {
  if (callee_.token) {
    nonce_ = make_nonce();
    ask(Knock{.to_manager = wanted_manager(), .nonce = nonce_});
  } else {
    reached_ = true;
    on_reached();
  }
}

bool Call::ask(const Note& note) {
  allow(callee_.timeout);
  return send(note);
}

void Call::on_note(Note note) {
  if (callee_.token && !sealed()) {
    const auto* challenge = std::get_if<Challenge>(&note);
    if (challenge == nullptr) return on_unproven(note);
    // The dialer proves first, so that a stranger who dials gets nothing to guess the token from.
    seal_with({*callee_.token, Seal::Side::dialer, nonce_, challenge->nonce});
    ask(Proof{});
  } else if (auto* refusal = std::get_if<Refusal>(&note)) {
    refused(std::move(*refusal));
  } else if (std::exchange(reached_, true)) {
    on_answer(std::move(note));
  } else {
    on_reached();
  }
}

// A stranger may say why it will not talk, but not that this member is evicted or replaced.
void Call::on_unproven(const Note& note) {
  const auto* refusal = std::get_if<Refusal>(&note);
  if (refusal == nullptr) {
    return refused({RefusalCode::unauthorized, "it did not prove that it knows the token"});
  }
  const RefusalCode code = refusal->code;
  const bool credible = code == RefusalCode::unauthorized || code == RefusalCode::wire_version ||
                        code == RefusalCode::unknown_world;
  refused({credible ? code : RefusalCode::not_yet, refusal->text});
}

void Call::refused(Refusal refusal) {
  close();
  // An older build cannot say that a listing is stale, and it has published none.
  if (callee_.lookup && refusal.code == RefusalCode::wire_version) {
    refusal.code = RefusalCode::unknown_world;
  }
  failure_ = {refusal.code, located(refusal.text)};
  if (failure_.code == RefusalCode::unknown_world) return try_next();
  on_given_up(failure_);
}

}  // namespace manyworld::detail
