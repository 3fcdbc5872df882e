// The inbox: pending `recv_any` calls on one side, and on the other the slots that have something.
#include "worlds/runtime/inbox.hpp"

#include <algorithm>
#include <new>

#include "worlds/runtime/slot.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t max_pending = 65536;
constexpr std::size_t max_closings = 1024;
/// A waiter polls parked sessions in turn, so more would make it slower than the control thread.
constexpr std::size_t max_parked = 16;

}  // namespace

std::shared_ptr<InboxImpl> InboxImpl::make(ControlLoop& loop,
                                           std::shared_ptr<SerialQueue> callbacks) {
  auto inbox = std::make_shared<InboxImpl>();
  inbox->callbacks_ = std::move(callbacks);
  inbox->fetch_queue_ = FetchQueue::make(loop, [weak = std::weak_ptr(inbox)]() -> std::size_t {
    const auto strong = weak.lock();
    return strong ? strong->waiting_receives() : 0;
  });
  const Lock lock(inbox->mutex_);
  inbox->timer_ =
      std::make_unique<Timer>(loop, weakly(inbox->weak_from_this(), &InboxImpl::on_timer));
  return inbox;
}

InboxImpl::~InboxImpl() {
  if (!inherited()) return;
  // The parent's timers must not be touched.
  [[maybe_unused]] const Timer* timer = timer_.release();
  [[maybe_unused]] const auto* queue = new (std::nothrow) std::shared_ptr(std::move(fetch_queue_));
}

std::size_t InboxImpl::waiting_receives() {
  const Lock lock(mutex_);
  return pending_.size();
}

Work<Message> InboxImpl::recv_any(const WaitOptions& options) {
  if (inherited()) return failed_work<Message>(forked_error());
  auto& op = *new InboxOp(shared_from_this(), deadline_after(options.timeout));
  Work<Message> work(&op);
  Lock lock(mutex_);
  op.add_reference_unshared();
  pending_.push_back(op);
  if (closed_) {
    fail(op, Errc::closed, "the inbox is closed");
  } else if (pending_.size() > max_pending) {
    fail(op, Errc::queue_full, "too many recv_any calls are pending; wait for some");
  } else if (!active()) {
    active_ = true;
    for (const auto& slot : std::exchange(ready_, {})) lock.unlocked([&] { slot->take_turn(0); });
  }
  serve_pending(lock);
  if (!fetch_queue_->empty()) fetch_queue_->on_receive(op.pending);
  if (op.pending && op.deadline < next_deadline_) {
    next_deadline_ = op.deadline;
    timer_->arm(op.deadline);
  }
  return work;
}

void InboxImpl::serve_pending(Lock& lock) {
  while (!pending_.empty()) {
    if (!kept_.empty()) {
      InboxOp& op = take_with_kept();
      op.succeed();
      op.drop_reference();
      continue;
    }
    if (!closings_.empty()) {
      InboxOp& op = take(*pending_.first());
      op.reports_closing = true;
      op.fail(std::move(closings_.front()));
      op.drop_reference();
      closings_.pop_front();
      continue;
    }
    if (ready_.empty()) return;
    const std::shared_ptr<Slot> slot = std::move(ready_.front());
    ready_.pop_front();
    ++first_ready_position_;
    lock.unlocked([&] { slot->take_turn(1); });
  }
}

void InboxImpl::close() {
  if (inherited()) return;
  const Lock lock(mutex_);
  closed_ = true;
  active_ = false;
  while (InboxOp* op = pending_.first()) fail(*op, Errc::closed, "the inbox is closed");
  ready_.clear();
  kept_.clear();
  closings_.clear();
  timer_.reset();
  fetch_queue_->close();
}

void InboxImpl::report_closing(Error error) {
  Lock lock(mutex_);
  if (closed_) return;
  if (closings_.size() == max_closings) closings_.pop_front();
  closings_.push_back(std::move(error));
  serve_pending(lock);
}

void InboxImpl::keep(InboxOp& dropped) {
  Lock lock(mutex_);
  if (closed_) return;
  add_in_order({dropped.session, std::move(dropped.value), dropped.provenance});
  serve_pending(lock);
}

InboxOp* InboxImpl::take_pending_or_keep(Kept kept) {
  const Lock lock(mutex_);
  if (closed_) return nullptr;
  add_in_order(std::move(kept));
  return pending_.empty() ? nullptr : &take_with_kept();
}

void InboxImpl::add_in_order(Kept kept) {
  const auto later = std::ranges::find_if(kept_, [&](const Kept& other) {
    return other.session == kept.session && other.provenance.sequence > kept.provenance.sequence;
  });
  kept_.insert(later, std::move(kept));
}

InboxOp& InboxImpl::take_with_kept() {
  InboxOp& op = take(*pending_.first());
  op.session = std::move(kept_.front().session);
  op.value = std::move(kept_.front().message);
  op.provenance = kept_.front().provenance;
  kept_.erase(kept_.begin());
  return op;
}

void InboxImpl::enlist(Slot& slot) {
  if (closed_) return;
  slot.ready_position_ = first_ready_position_ + ready_.size();
  ready_.push_back(slot.shared_from_this());
}

bool InboxImpl::enlist_while_inactive(const std::shared_ptr<Slot>& slot) {
  const Lock lock(mutex_);
  if (active()) return false;
  enlist(*slot);
  return true;
}

void InboxImpl::delist(const Slot& slot) {
  const Lock lock(mutex_);
  const std::size_t index = slot.ready_position_ - first_ready_position_;
  if (index >= ready_.size() || ready_[index].get() != &slot) return;
  // The last one takes its place. A walk would make it quadratic to close many worlds.
  ready_.back()->ready_position_ = slot.ready_position_;
  ready_[index].swap(ready_.back());
  ready_.pop_back();
}

bool InboxImpl::park(const std::shared_ptr<Session>& session) {
  if (!active()) return true;
  const Lock lock(mutex_);
  if (sleepers_ != 0 || parked_.size() == max_parked) return false;
  parked_.push_back(session);
  return true;
}

void InboxImpl::unpark(const Session& session) {
  const Lock lock(mutex_);
  std::erase_if(parked_, [&](const auto& other) { return other.get() == &session; });
}

bool InboxImpl::wake_to_poll() {
  if (!active()) return false;
  const Lock lock(mutex_);
  InboxOp* op = pending_.first();
  if (sleepers_ != 1 || !op->has_sleeper || !op->wake_to_poll()) return false;
  op->has_sleeper = false;
  sleepers_ = 0;
  return true;
}

InboxOp& InboxImpl::take(InboxOp& op) noexcept {
  pending_.remove(op);
  op.pending = false;
  if (op.has_sleeper) --sleepers_;
  return op;
}

void InboxImpl::fail(InboxOp& op, Errc code, const char* cause) {
  take(op).fail({.code = code, .cause = cause});
  op.drop_reference();
}

void InboxImpl::on_timer() {
  const TimePoint now = Clock::now();
  const Lock lock(mutex_);
  next_deadline_ = never;
  for (InboxOp* next = pending_.first(); next != nullptr;) {
    InboxOp& op = *std::exchange(next, next->next);
    if (op.deadline <= now) {
      fail(op, Errc::timeout, "recv_any timed out: no message came");
    } else {
      next_deadline_ = std::min(next_deadline_, op.deadline);
    }
  }
  if (timer_) timer_->arm(next_deadline_);
}

Poll InboxOp::poll() {
  std::shared_ptr<Session> chosen;
  {
    const Lock lock(inbox_->mutex_);
    const std::uint64_t turn = inbox_->polls() + 1;
    inbox_->polls_.store(turn, std::memory_order_relaxed);
    if (inbox_->parked_.empty()) return Poll::idle;
    chosen = inbox_->parked_[turn % inbox_->parked_.size()];
  }
  return chosen->poll(nullptr);
}

void InboxOp::mark_sleeping() {
  std::vector<std::shared_ptr<Session>> parked;
  {
    const Lock lock(inbox_->mutex_);
    if (!pending) return;
    if (!std::exchange(has_sleeper, true)) ++inbox_->sleepers_;
    parked = inbox_->parked_;
  }
  for (const std::shared_ptr<Session>& each : parked) each->unpark();
}

void InboxOp::request_cancel() {
  {
    const Lock lock(inbox_->mutex_);
    if (pending) return inbox_->fail(*this, Errc::cancelled, "recv_any was cancelled");
  }
  // A slot has given it a result. The next transaction there ends only once that is published.
  if (!ended()) session->unpark();
}

void InboxOp::abandon(bool detached) {
  if (detached) return;
  request_cancel();
  if (reports_closing) return inbox_->report_closing(*failure());
  if (!session) return;
  if (failure() != nullptr) {
    if (!session->return_loss()) inbox_->report_closing(*failure());
  } else if (!session->return_message(value, provenance)) {
    inbox_->keep(*this);
  }
}

SerialQueue* InboxOp::callback_queue() const {
  return session ? session->context().callbacks.get() : inbox_->callbacks_.get();
}

}  // namespace manyworld::detail
