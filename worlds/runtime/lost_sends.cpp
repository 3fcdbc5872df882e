// What the log says about sends that failed while nobody was waiting for them.
#include "worlds/runtime/lost_sends.hpp"

#include <algorithm>
#include <utility>

namespace manyworld::detail {

std::optional<std::string> LostSendSummary::take_line(int rank, TimePoint now) {
  const std::uint64_t count = std::exchange(count_, 0);
  if (count == 0) return {};
  quiet_until_ = now + interval_;
  interval_ = std::min<Duration>(2 * interval_, std::chrono::minutes(1));
  return cat(count, count == 1 ? " send" : " sends", " to rank ", rank, " that nobody waited for ",
             count == 1 ? "was" : "were", " lost: ", first_cause_);
}

void UnreadRefusalWarning::write(const Error& error) {
  if (written_.exchange(true)) return;
  log_->write(LogLevel::warning, "world ", quoted(error.world),
              ": an operation that nobody waited for has failed, and further ones are not logged: ",
              error.cause);
}

}  // namespace manyworld::detail
