// The inbox: pending `recv_any` calls on one side, and on the other the slots that have something.
//
// Its cost does not depend on the number of worlds. A slot's lock is taken before the inbox's.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "core/control_loop.hpp"
#include "core/user_code.hpp"
#include "worlds/runtime/fetch_queue.hpp"
#include "worlds/runtime/operations.hpp"

namespace manyworld::detail {

class Slot;

class InboxOp final : public OperationOf<Message>,
                      public ListNode<InboxOp>,
                      public Recycled<InboxOp> {
 public:
  InboxOp(std::shared_ptr<InboxImpl> inbox, TimePoint due)
      : deadline(due), inbox_(std::move(inbox)) {}

  const TimePoint deadline;
  /// Where its message or loss came from, once it has one.
  std::shared_ptr<Session> session;
  Provenance provenance;
  /// Its error is that of a world that closed.
  bool reports_closing = false;
  /// These two are under the inbox's lock. Once it is not pending, it has its result.
  bool pending = true;
  bool has_sleeper = false;

 private:
  Poll poll() override;
  void mark_sleeping() override;
  void request_cancel() override;
  void abandon(bool detached) override;
  [[nodiscard]] SerialQueue* callback_queue() const override;

  std::shared_ptr<InboxImpl> inbox_;
};

class InboxImpl : public std::enable_shared_from_this<InboxImpl> {
 public:
  /// A message that has come back, and that its slot can no longer offer.
  struct Kept {
    std::shared_ptr<Session> session;
    Message message{};
    Provenance provenance{};
  };

  static std::shared_ptr<InboxImpl> make(ControlLoop& loop, std::shared_ptr<SerialQueue> callbacks);
  InboxImpl() = default;
  InboxImpl(const InboxImpl&) = delete;
  InboxImpl& operator=(const InboxImpl&) = delete;
  ~InboxImpl();

  Work<Message> recv_any(const WaitOptions& options);
  void close();
  /// Reports, once, that a world closed by itself.
  void report_closing(Error error);
  /// Takes back the message of a dropped `recv_any`, for a world that may have closed since.
  void keep(InboxOp& dropped);

  /// It has had a `recv_any`, and is not closed.
  [[nodiscard]] bool active() const noexcept { return active_.load(std::memory_order_acquire); }
  [[nodiscard]] bool inherited() const noexcept { return origin_.inherited(); }

  // For slots, with their lock held.

  /// If `may_deliver` and a call is pending, has `fill(InboxOp&)` store its result, and returns it
  /// with a reference, for the slot to publish. Otherwise the slot joins the ready list.
  template <class F>
  InboxOp* take_pending_or_enlist(Slot& slot, bool may_deliver, F&& fill) MW_EXCLUDES(mutex_) {
    const Lock lock(mutex_);
    if (!may_deliver || pending_.empty()) {
      enlist(slot);
      return nullptr;
    }
    InboxOp& op = take(*pending_.first());
    std::forward<F>(fill)(op);
    return &op;
  }
  /// The same for a message that is still in its link, and so calls for no place in the list.
  template <class F>
  InboxOp* take_pending(F&& fill) MW_EXCLUDES(mutex_) {
    const Lock lock(mutex_);
    if (pending_.empty()) return nullptr;
    InboxOp& op = take(*pending_.first());
    std::forward<F>(fill)(op);
    return &op;
  }
  /// For a slot whose world has closed. If no call is pending, the next one gets the message.
  InboxOp* take_pending_or_keep(Kept kept) MW_EXCLUDES(mutex_);
  /// False if the inbox has just become active.
  bool enlist_while_inactive(const std::shared_ptr<Slot>& slot);
  void delist(const Slot& slot);

  // For sessions, with their lock held.

  [[nodiscard]] FetchQueue& fetch_queue() const noexcept { return *fetch_queue_; }
  /// Whether the session may be parked. If so, this inbox's waiters poll it.
  bool park(const std::shared_ptr<Session>& session);
  void unpark(const Session& session);
  /// If one thread sleeps in `recv_any`, has it go back to polling.
  bool wake_to_poll();
  /// Changes whenever a thread waits in `recv_any`.
  [[nodiscard]] std::uint64_t polls() const noexcept {
    return polls_.load(std::memory_order_relaxed);
  }

 private:
  friend class InboxOp;

  void enlist(Slot& slot) MW_REQUIRES(mutex_);
  void add_in_order(Kept kept) MW_REQUIRES(mutex_);
  /// Stores the first kept message in the first pending call, and takes that off the list.
  InboxOp& take_with_kept() MW_REQUIRES(mutex_);
  /// Takes `op` off the pending list. The caller ends it and drops the list's reference.
  InboxOp& take(InboxOp& op) noexcept MW_REQUIRES(mutex_);
  void fail(InboxOp& op, Errc code, const char* cause) MW_REQUIRES(mutex_);
  void serve_pending(Lock& lock) MW_REQUIRES(mutex_);
  std::size_t waiting_receives() MW_EXCLUDES(mutex_);
  void on_timer() MW_EXCLUDES(mutex_);

  OriginProcess origin_;
  std::shared_ptr<SerialQueue> callbacks_;
  std::shared_ptr<FetchQueue> fetch_queue_;
  Mutex mutex_;
  std::atomic<bool> active_{false};
  bool closed_ MW_GUARDED_BY(mutex_) = false;
  List<InboxOp> pending_ MW_GUARDED_BY(mutex_);
  std::deque<std::shared_ptr<Slot>> ready_ MW_GUARDED_BY(mutex_);
  /// Positions on the ready list count on from this.
  std::size_t first_ready_position_ MW_GUARDED_BY(mutex_) = 0;
  std::deque<Error> closings_ MW_GUARDED_BY(mutex_);
  /// Each session's are in the order in which they came.
  std::vector<Kept> kept_ MW_GUARDED_BY(mutex_);
  std::unique_ptr<Timer> timer_ MW_GUARDED_BY(mutex_);
  TimePoint next_deadline_ MW_GUARDED_BY(mutex_) = never;

  std::vector<std::shared_ptr<Session>> parked_ MW_GUARDED_BY(mutex_);
  /// The pending calls that a thread sleeps on, or that have a callback.
  std::size_t sleepers_ MW_GUARDED_BY(mutex_) = 0;
  std::atomic<std::uint64_t> polls_{0};
};

}  // namespace manyworld::detail
