// The pool's calls, and the choice of which thread reads its inbox.
//
// One thread at a time reads, for all requests. If it can, a thread that waits for its result does
// that itself, which spares a hand-off. Otherwise the pump does.
#include <algorithm>

#include "leader.hpp"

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
  auto answer = std::make_shared<Answer>(PromiseOptions{
      .on_cancel = weakly([id](Leader& self) { self.cancel(id); }),
      .on_wait = weakly([id](Leader& self, Duration timeout) { self.read_for(id, timeout); }),
      .on_attend = weakly([id](Leader& self) { self.attend(id); }),
      .callbacks = callbacks_});
  Work<Message> work = answer->promise.work();
  const TimePoint deadline = after(Clock::now(), options.timeout);
  Lock lock(mutex_);
  if (closed_) return work;
  requests_[id] = {std::move(answer), std::move(message), options.stream};
  dispatcher_.submit(id, deadline, options.retry);
  settle(lock);
  return work;
}

Work<void> Leader::watch(bool for_room, const WaitOptions& options) {
  const Id id = ++last_id_;
  Promise<void> promise(
      {.on_cancel = weakly([id](Leader& self) { self.cancel(id); }), .callbacks = callbacks_});
  Work<void> work = promise.work();
  if (inherited()) {
    promise.set(inbox_.recv_any().wait().error());
    return work;
  }
  Lock lock(mutex_);
  watches_.push_back({id, for_room, after(Clock::now(), options.timeout), std::move(promise)});
  settle(lock);
  return work;
}

PoolStatus Leader::status() {
  if (inherited()) return {};
  const Lock lock(mutex_);
  if (closed_) return {{}, 0, 0, dispatcher_.retries(), dispatcher_.replicas_lost()};
  PoolStatus status{{},
                    dispatcher_.queued(),
                    dispatcher_.in_flight(),
                    dispatcher_.retries(),
                    dispatcher_.replicas_lost()};
  for (const auto& [id, replica] : dispatcher_.replicas()) {
    const Peer& peer = members_.at(id).peer;
    status.replicas.push_back({peer.world_name(), static_cast<int>(replica.stage), peer.pid(),
                               replica.load, replica.served, replica.links.size(),
                               replica.draining});
  }
  std::ranges::stable_sort(status.replicas, {}, &ReplicaStatus::stage);
  return status;
}

void Leader::close() {
  if (inherited() || stopped_) return;
  Lock lock(mutex_);
  end_all();
  settle(lock);
  inbox_.close();
  manager_.close();
  pump_thread_.flush(1s);
  callbacks_.flush(1s);
  stopped_ = true;
}

void Leader::cancel(Id id) {
  const Error cancelled{.code = Errc::cancelled, .cause = "it was cancelled"};
  Lock lock(mutex_);
  for (const Watch& watch : watches_) {
    if (watch.id == id) watch.promise.set(cancelled);
  }
  watches_.remove_if([&](const Watch& watch) { return watch.id == id; });
  dispatcher_.cancel(id);
  end(id, cancelled);
  settle(lock);
}

void Leader::attend(Id id) {
  const Lock lock(mutex_);
  const auto found = requests_.find(id);
  if (found == requests_.end()) return;
  if (!std::exchange(found->second.attended, true)) ++attended_;
  if (!reading_) wake_pump_.notify_one();
}

void Leader::read_for(Id id, Duration timeout) {
  const TimePoint until = after(Clock::now(), timeout);
  Lock lock(mutex_);
  waiter_seen_ = true;
  if (reading_) return;
  reading_ = true;
  reading_for_ = id;
  // At least once, since the pump stands back even for a thread whose waits are very short.
  while (requests_.contains(id)) {
    read(lock, until);
    if (Clock::now() >= until) break;
  }
  reading_ = false;
  if (attended_ != 0 || pump_asleep_) wake_pump_.notify_one();
}

void Leader::pump() {
  Lock lock(mutex_);
  while (!closed_) {
    if (!reading_ && (attended_ != 0 || !waiter_seen_)) {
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
  if (!next_.valid()) next_ = inbox_.recv_any();
  const TimePoint wake_at = std::min(until, alarm());
  blocked_until_ = wake_at;
  lock.unlock();
  std::optional<Result<Message>> news;
  if (next_.wait_for(wake_at - Clock::now())) news = next_.wait();
  lock.lock();
  blocked_until_.reset();
  if (news) next_ = {};
  if (news && !closed_) *news ? receive(**news) : receive(news->error());
  settle(lock);
  news.reset();
  lock.lock();
}

bool Leader::review(const Watch& watch, TimePoint now) {
  if (closed_) return watch.promise.set(closed_error());
  const char* const full = dispatcher_.has_room() ? "" : "the queue is full";
  const std::string obstacle = watch.for_room ? full : dispatcher_.obstacle();
  if (obstacle.empty()) return watch.promise.set({});
  return now >= watch.deadline &&
         watch.promise.set(Error{.code = Errc::timeout, .cause = "timed out: " + obstacle});
}

TimePoint Leader::alarm() const {
  TimePoint first = dispatcher_.alarm();
  for (const Watch& watch : watches_) first = std::min(first, watch.deadline);
  return first;
}

}  // namespace serving

Pool::Pool(PoolOptions options) : leader_(std::make_shared<serving::Leader>(std::move(options))) {
  leader_->start();
}

Pool::~Pool() { close(); }

Work<Message> Pool::submit(Message request, const RequestOptions& options) {
  return leader_->submit(std::move(request), options);
}

Work<void> Pool::wait_ready(const WaitOptions& options) { return leader_->watch(false, options); }
Work<void> Pool::wait_for_room(const WaitOptions& options) { return leader_->watch(true, options); }
PoolStatus Pool::status() const { return leader_->status(); }
const std::string& Pool::address() const noexcept { return leader_->address(); }
WorldManager& Pool::manager() const noexcept { return leader_->manager(); }
void Pool::close() noexcept { leader_->close(); }

}  // namespace manyworld
