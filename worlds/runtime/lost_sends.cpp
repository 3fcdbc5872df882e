// How the program learns of sends that failed while nobody was waiting for them.
#include "worlds/runtime/lost_sends.hpp"

#include <algorithm>
#include <utility>

#include "worlds/runtime/context.hpp"

namespace manyworld::detail {

void LostSends::on_failed(const Error& error, bool dropped) {
  if (error.code == Errc::cancelled) return;
  if (!leaving_) return dropped ? on_unread(error) : void();
  total_ += dropped ? 1 : 0;
  // A program that holds the Work has asked for that timeout, and will see it.
  if (error.code == Errc::timeout && !dropped) return;
  ++sends_cut_off_;
  blame(error.cause);
}

void LostSends::on_unread(const Error& error) {
  if (error.code == Errc::cancelled) return;
  ++total_;
  // A world that is leaving may have no control thread left to write a line later.
  if (leaving_) return context_.unread_refusal_warning->write(error);
  if (unlogged_++ == 0) first_unlogged_cause_ = error.cause;
}

void LostSends::write_log() {
  const std::uint64_t count = std::exchange(unlogged_, 0);
  if (count == 0) return;
  quiet_until_ = Clock::now() + interval_;
  interval_ = std::min<Duration>(2 * interval_, std::chrono::minutes(1));
  context_.write_log(LogLevel::warning, count, count == 1 ? " send" : " sends", " to rank ", rank_,
                     " that nobody waited for ", count == 1 ? "was" : "were",
                     " lost: ", first_unlogged_cause_);
}

void LostSends::on_new_session() {
  write_log();
  quiet_until_ = {};
  interval_ = shortest_interval;
}

void LostSends::begin_leaving(std::size_t unsent) {
  write_log();
  leaving_ = true;
  sends_cut_off_ = unsent;
  if (unsent != 0) blame("the rank had been lost, and that error was never read");
}

void LostSends::blame(const std::string& why) {
  if (why_cut_off_.empty()) why_cut_off_ = why;
}

void LostSends::on_rest_cut_off(std::string what, const std::string& why) {
  rest_cut_off_ = std::move(what);
  blame(why);
}

std::string LostSends::cut_off() const {
  if (sends_cut_off_ == 0)
    return rest_cut_off_.empty() ? "" : cat(rest_cut_off_, ": ", why_cut_off_);
  const bool one = sends_cut_off_ == 1;
  return cat(sends_cut_off_, one ? " send" : " sends", " to rank ", rank_, one ? " was" : " were",
             " cut off: ", why_cut_off_);
}

void UnreadRefusalWarning::write(const Error& error) {
  if (written_.exchange(true)) return;
  log_->write(LogLevel::warning, "world ", quoted(error.world),
              ": an operation that nobody waited for has failed, and further ones are not logged: ",
              error.cause);
}

}  // namespace manyworld::detail
