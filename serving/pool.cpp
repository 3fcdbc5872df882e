// The pool's calls, and the choice of which thread reads its inbox.
//
// One thread at a time reads, for all requests. If it can, a thread that waits for its result does
// that itself, which spares a hand-off. Otherwise the pump does.
#include <algorithm>
#include <thread>

#include "copies.hpp"
#include "leader.hpp"
#include "options.hpp"
#include "trailer.hpp"

namespace manyworld {
namespace serving {
namespace {

using namespace std::chrono_literals;

/// How long the pump leaves the inbox to a thread that may be about to wait again.
constexpr Duration lease = 1ms;

}  // namespace

void Leader::start() {
  pump_thread_.post([self = shared_from_this()] { self->pump(); });
}

Work<Message> Leader::submit(Message message, const RequestOptions& options) {
  if (inherited()) return inbox_.recv_any();  // It fails with `forked`.
  const Id id = ++last_id_;
  auto answer = std::make_shared<PendingResult>(PromiseOptions{
      .on_cancel = weakly([id](Leader& self) { self.cancel(id); }),
      .on_wait = weakly([id](Leader& self, Duration timeout) { self.read_for(id, timeout); }),
      .on_attend = weakly([id](Leader& self) { self.mark_sleeping(id); }),
      .callbacks = callbacks_,
      .cancel_on_drop = false,
      .on_unread_error =
          weakly([](Leader& self, const Error& error) { self.unread_errors_.add(error); })});
  Work<Message> work = answer->promise.work();
  Request request{answer, std::move(message), options, after(Clock::now(), options.timeout)};
  if (!options.borrow) {
    Result<void> copied =
        replace_by_copies(request.message.tensors, options.stream, copier_, max_message_bytes_);
    if (!copied) {
      answer->result = std::move(copied).error();
      return work;
    }
    request.options.stream = {};
  }
  Lock lock(mutex_);
  if (closing_ || closed_) {
    answer->result = closed_error();
    return work;
  }
  transact(lock, [&] { dispatch(id, requests_.emplace(id, std::move(request)).first->second); });
  return work;
}

Work<void> Leader::wait_for_goal(Goal goal, const WaitOptions& options) {
  const Id id = ++last_id_;
  Promise<void> promise(
      {.on_cancel = weakly([id](Leader& self) { self.cancel(id); }),
       .on_wait = weakly([id](Leader& self, Duration timeout) { self.read_for(id, timeout); }),
       .callbacks = callbacks_});
  Work<void> work = promise.work();
  if (inherited()) {
    // A forked child has nothing to close.
    promise.set(goal == Goal::closed ? Result<void>() : inbox_.recv_any().wait().error());
    return work;
  }
  Lock lock(mutex_);
  goal_waits_.emplace(id, GoalWait{goal, after(Clock::now(), options.timeout), std::move(promise)});
  transact(lock, [] {});
  return work;
}

PoolStatus Leader::status() {
  if (inherited()) return {};
  const Lock lock(mutex_);
  PoolStatus status{.retries = dispatcher_.retries(),
                    .replicas_lost = dispatcher_.replicas_lost(),
                    .handler_failures = dispatcher_.handler_failures(),
                    .unread_errors = unread_errors_.total()};
  if (closed_) return status;
  status.queued = dispatcher_.queued();
  status.in_flight = dispatcher_.in_flight();
  for (const auto& [id, replica] : dispatcher_.replicas()) {
    const Peer& peer = sessions_.at(id).peer;
    status.replicas.push_back({replica_name_in(peer.world_name()), static_cast<int>(replica.stage),
                               peer.pid(), replica.load, replica.served, replica.links.size(),
                               replica.draining, replica.failed, dispatcher_.is_out(replica)});
  }
  std::ranges::stable_sort(status.replicas, {}, &ReplicaStatus::stage);
  return status;
}

void Leader::cancel(Id id) {
  Error cancelled = make_error(Errc::cancelled, "it was cancelled");
  Lock lock(mutex_);
  transact(lock, [&] {
    if (const auto entry = goal_waits_.extract(id)) {
      entry.mapped().promise.set(std::move(cancelled));
      wake_reader_of(id);
    } else {
      end(id, std::move(cancelled));
      dispatcher_.cancel(id);
    }
  });
}

void Leader::mark_sleeping(Id id) {
  const Lock lock(mutex_);
  const auto found = requests_.find(id);
  if (found == requests_.end()) return;
  found->second.awaited = true;
  if (!std::exchange(found->second.sleeping, true)) ++sleeping_requests_;
  if (!reading_) wake_pump_.notify_one();
}

void Leader::read_for(Id id, Duration timeout) {
  const TimePoint until = after(Clock::now(), timeout);
  Lock lock(mutex_);
  if (const auto found = requests_.find(id); found != requests_.end()) found->second.awaited = true;
  waiter_seen_ = true;
  if (reading_) return;
  reading_ = true;
  reading_for_ = id;
  // Read at least once. The pump leaves the inbox to any thread that waits, however short its
  // timeout.
  while (requests_.contains(id) || goal_waits_.contains(id)) {
    read(lock, until);
    if (Clock::now() >= until) break;
  }
  reading_ = false;
  if (sleeping_requests_ != 0 || pump_asleep_) wake_pump_.notify_one();
}

void Leader::wake_reader_of(Id id) const noexcept {
  if (id == reading_for_ && blocked_until_) next_.cancel();
}

void Leader::pump() {
  Lock lock(mutex_);
  while (!closed_) {
    if (!reading_ && (sleeping_requests_ != 0 || !waiter_seen_)) {
      reading_ = true;
      read(lock, never);
      reading_ = false;
    } else if (std::exchange(waiter_seen_, false)) {
      wake_pump_.wait_for(lock, lease);
    } else {
      pump_asleep_ = true;
      wake_pump_.wait(lock);
      pump_asleep_ = false;
    }
  }
}

void Leader::read(Lock& lock, TimePoint until) {
  std::optional<Result<Message>> news;
  try {
    if (!next_.valid()) next_ = inbox_.recv_any();
  } catch (const std::bad_alloc&) {
    transact(lock, [] {});
    std::this_thread::sleep_for(1ms);
    return lock.lock();
  }
  const TimePoint wake_at = std::min(until, alarm());
  blocked_until_ = wake_at;
  lock.unlock();
  const bool has_news = next_.wait_for(wake_at - Clock::now());
  lock.lock();
  blocked_until_.reset();
  transact(lock, [&] {
    if (!has_news) return;
    news = std::exchange(next_, {}).wait();
    if (!closed_) *news ? receive(**news) : receive(news->error());
  });
  news.reset();
  lock.lock();
}

void Leader::end_goal_waits(TimePoint now) {
  const auto result_of = [&](const GoalWait& wait) -> std::optional<Result<void>> {
    if (wait.goal == Goal::closed) return closed_ ? std::optional(Result<void>()) : std::nullopt;
    if (closing_ || closed_) return closed_error();
    const char* const full = dispatcher_.has_room() ? "" : "the queue is full";
    const std::string obstacle = wait.goal == Goal::room ? full : dispatcher_.obstacle();
    if (obstacle.empty()) return Result<void>();
    if (now < wait.deadline) return std::nullopt;
    return Error{.code = Errc::timeout, .cause = "timed out: " + obstacle};
  };
  std::erase_if(goal_waits_, [&](const auto& each) {
    std::optional<Result<void>> result = result_of(each.second);
    if (!result) return false;
    each.second.promise.set(std::move(*result));
    wake_reader_of(each.first);
    return true;
  });
}

TimePoint Leader::alarm() const {
  TimePoint first = std::min(dispatcher_.alarm(), next_trim_);
  for (const auto& [id, wait] : goal_waits_) first = std::min(first, wait.deadline);
  if (!closing_) return first;
  return std::min(first, closing_->deadline.value_or(closing_->clock.next_tick()));
}

}  // namespace serving

Pool::Pool(PoolOptions options)
    : leader_(std::make_shared<serving::Leader>(serving::checked(std::move(options)))) {
  leader_->start();
}

Pool::~Pool() { static_cast<void>(leader_->close({}, /*log_error=*/true)); }

Work<Message> Pool::submit(Message request, const RequestOptions& options) {
  return leader_->submit(std::move(request), options);
}

Work<void> Pool::wait_ready(const WaitOptions& options) {
  return leader_->wait_for_goal(serving::Leader::Goal::ready, options);
}

Work<void> Pool::wait_for_room(const WaitOptions& options) {
  return leader_->wait_for_goal(serving::Leader::Goal::room, options);
}

PoolStatus Pool::status() const { return leader_->status(); }
const std::string& Pool::address() const noexcept { return leader_->address(); }
WorldManager& Pool::manager() const noexcept { return leader_->manager(); }

Work<void> Pool::begin_close(std::optional<Duration> timeout) {
  return leader_->begin_close(timeout);
}

Result<void> Pool::close(std::optional<Duration> timeout) noexcept {
  // A copy, since a callback that this waits for may destroy the pool.
  return std::shared_ptr(leader_)->close(timeout, /*log_error=*/false);
}

}  // namespace manyworld
