// How a pool closes: it finishes the requests that nobody waits for, and says what it cut off.
#include <algorithm>

#include "leader/leader.hpp"
#include "trailer.hpp"

namespace manyworld::serving {
namespace {

void try_to_log(const WorldManager& manager, const Error& error) noexcept {
  try {
    manager.log(LogLevel::error, error.cause);
  } catch (const std::bad_alloc&) {
    return;
  }
}

}  // namespace

Work<void> Leader::begin_close(std::optional<Duration> timeout) {
  if (!inherited()) {
    const TimePoint now = Clock::now();
    Lock lock(mutex_);
    if (!closing_) closing_.emplace(Closing{.clock = AwakeClock(transfer_timeout_)});
    readiness_as_of_.reset();
    std::optional<TimePoint>& deadline = closing_->deadline;
    if (timeout) deadline = std::min(deadline.value_or(never), after(now, timeout));
    if (timeout == Duration::zero()) closing_->at_once = true;
    transact(lock, [&] {
      for (auto next = requests_.begin(); next != requests_.end();) {
        const auto& [id, request] = *next++;
        if (!request.awaited || request.dropped()) continue;
        dispatcher_.cancel(id);
        end(id, closed_error());
      }
    });
  }
  return wait_for_goal(Goal::closed, {});
}

void Leader::review_closing(TimePoint now) {
  if (!closing_ || closed_) return;
  if (!requests_.empty()) {
    const std::string reason = reason_to_give_up(*closing_, now);
    if (reason.empty()) return;
    cut_off(reason);
  }
  end_all();
}

std::string Leader::reason_to_give_up(Closing& closing, TimePoint now) const {
  closing.clock.advance(now);
  const std::uint64_t hops = dispatcher_.totals().hops_finished();
  if (std::exchange(closing.hops_finished, hops) != hops) {
    closing.progressed_at = closing.clock.elapsed();
  }
  // What keeps every request that is left from being served, if something does.
  std::string obstacle;
  for (const auto& [model, counts] : dispatcher_.requests().counts()) {
    obstacle = counts.in_flight == 0 ? dispatcher_.fleet().obstacle(model) : "";
    if (obstacle.empty()) break;
  }
  const std::string detail = obstacle.empty() ? "" : ": " + obstacle;
  if (closing.at_once) return "it was told to stop at once" + detail;
  if (closing.deadline) return now < *closing.deadline ? "" : "its timeout passed" + detail;

  // With no replica to serve them, go on waiting only if a request was dropped, whose failure
  // nobody would see, and only if the last replica was lost and so may come back.
  const auto is_dropped = [](const auto& each) { return each.second.dropped(); };
  if (!obstacle.empty() && (last_replica_left_ || std::ranges::none_of(requests_, is_dropped))) {
    return obstacle;
  }
  if (closing.clock.elapsed() - closing.progressed_at < transfer_timeout_) return {};
  return "no handler finished within transfer_timeout (" + in_milliseconds(transfer_timeout_) +
         ")" + detail;
}

void Leader::cut_off(const std::string& reason) {
  const auto dropped = static_cast<std::size_t>(
      std::ranges::count_if(requests_, [](const auto& each) { return each.second.dropped(); }));
  if (const std::size_t held = requests_.size() - dropped; held != 0) {
    manager_.log(LogLevel::warning, "closing the pool failed " + std::to_string(held) +
                                        " request(s) that nobody had waited for yet: " + reason);
  }
  if (dropped != 0) {
    close_result_ = Error{.code = Errc::timeout,
                          .cause = "closing the pool cut off " + std::to_string(dropped) +
                                   " dropped request(s), which may not have run: " + reason};
  }
  while (!requests_.empty()) end(requests_.begin()->first, make_error(Errc::closed, cut_off_cause));
}

// What is still being sent to a replica is of no use, so these worlds need not linger.
void Leader::leave_replicas() {
  acceptor_.close();
  std::vector<Work<void>> leaves;
  for (const WorldStatus& world : manager_.status().worlds) {
    if (!world.name.starts_with(replica_prefix)) continue;
    leaves.push_back(manager_.find(world.name).leave({.timeout = brief_leave}));
  }
  for (Work<void>& leave : leaves) static_cast<void>(leave.wait());
}

Result<void> Leader::close(std::optional<Duration> timeout, bool log_error) noexcept {
  if (inherited() || stopped_) return {};
  const TimePoint deadline = after(Clock::now(), timeout);
  try {
    static_cast<void>(begin_close(timeout).wait());
    leave_replicas();
  } catch (const std::exception&) {
    Lock lock(mutex_);
    if (!requests_.empty()) close_result_ = out_of_memory_error();
    transact(lock, [&] { end_all(); });
  }
  inbox_.close();
  {
    std::map<Id, History> histories;
    const Lock lock(mutex_);
    histories.swap(histories_);
  }
  pump_thread_.flush(brief_leave);
  unread_errors_.close();
  Result<void> result = [&] {
    const Lock lock(mutex_);
    return std::exchange(close_result_, {});
  }();
  // Before the manager closes, which waits for its log.
  if (!result && log_error) try_to_log(manager_, result.error());
  if (timeout) timeout = std::max<Duration>(deadline - Clock::now(), {});
  // What is left are the program's own worlds.
  if (Result<void> closed = manager_.close(timeout); !closed) {
    if (log_error || !result) try_to_log(manager_, closed.error());
    if (result) result = std::move(closed);
  }
  callbacks_.flush(brief_leave);
  stopped_ = true;
  return result;
}

}  // namespace manyworld::serving
