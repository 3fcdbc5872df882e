// The receiving half of a session: turns frames into messages, and ends receives. Under the
// session's lock. inbound.cpp has the matching and the frames; landing.cpp brings a payload to its
// memory.
#pragma once

#include <deque>
#include <list>
#include <memory>
#include <set>
#include <vector>

#include "link/frame.hpp"
#include "worlds/runtime/parcel.hpp"

namespace manyworld::detail {

struct Placement;

/// The memory that unread messages hold.
struct Backlog {
  /// Against the window.
  std::size_t cost = 0;
  /// Against the limit on fetching ahead.
  std::size_t prefetched = 0;
};

class Inbound {
 public:
  Inbound(Session& session, std::size_t window) : session_(session), matcher_(window) {}
  Inbound(const Inbound&) = delete;
  Inbound& operator=(const Inbound&) = delete;
  ~Inbound();

  void post(RecvOp& op);
  /// The short cut for a receive that only has to wait, and calls for no frame. False if it must be
  /// posted.
  bool wait_at_once(RecvOp& op);
  /// `why` is `cancelled` or `timeout`. It does nothing once the receive is matched.
  void cancel(RecvOp& op, Errc why);
  /// Its Work is gone: cancels it, and sees to it that its message is not lost.
  void drop(RecvOp& op);
  /// The message of a matched `recv_into`, if it can be led away from the buffers now. Else null.
  [[nodiscard]] Parcel* movable_parcel(const RecvOp& op) const;
  /// `drop` for that receive. If its message is in place, `copies` stand in for the buffers.
  void drop_into(RecvOp& op, std::vector<Tensor> copies);
  /// Cancels what is overdue, and returns the next deadline.
  TimePoint expire(TimePoint now);
  std::size_t discard(Tag tag);
  void put_back(Message&& message, const Provenance& provenance);

  /// Whether the oldest unmatched message is whole and may go to the inbox.
  bool has_message_for_inbox();
  void take_for_inbox(Message& message, Provenance& provenance);
  /// Fetches ahead and queues credit. `leftovers` belong to this rank's earlier sessions.
  void settle(const Backlog& leftovers);
  /// True if `settle` would surely do nothing.
  [[nodiscard]] bool settled() const noexcept { return offers_.empty() && !matcher_.has_plans(); }

  /// The short cut for a `stream` that starts with a whole small message for the next `recv_into`.
  /// Returns the bytes that it took, or 0 if they must go the long way.
  std::size_t take_at_once(ConstBytes stream);
  [[nodiscard]] bool expects_more() const noexcept { return matcher_.next_in_line() != nullptr; }

  /// False if the frame breaks the protocol.
  bool on_frame(const FrameHeader& header, ByteReader& body);
  /// Where the link's next bytes go; empty if a frame comes next.
  Bytes payload_space() noexcept {
    return payload_left_ == 0 ? Bytes()
                              : filling_->cursor.peek(filling_->destination(), payload_left_);
  }
  void on_payload(std::size_t bytes);
  [[nodiscard]] bool in_payload() const noexcept { return payload_left_ != 0; }
  void on_transfer_finished(std::uint64_t offer);

  /// The sender is leaving, and gives up unless it sees that its messages are being taken.
  void credit_every_message() noexcept { matcher_.credit_every_message(); }
  /// This member is leaving: fails waiting receives with `error`, and turns all messages away.
  void refuse_all(const Error& error);
  /// The session has ended: fails the receives whose buffers nothing is writing.
  void end();
  /// Nothing writes to any buffer now: fails the rest.
  void release();

  [[nodiscard]] bool has_queued(const std::optional<Tag>& filter) const {
    return matcher_.first_queued_for(filter) != nullptr;
  }
  [[nodiscard]] std::size_t queued() const noexcept { return matcher_.queued().size(); }
  [[nodiscard]] std::size_t pending() const noexcept {
    return matcher_.waiting().size() + matcher_.matched().size();
  }
  [[nodiscard]] Backlog backlog() const noexcept { return {matcher_.queued_cost(), prefetched_}; }
  [[nodiscard]] bool transferring() const noexcept { return !moving_.empty(); }
  [[nodiscard]] bool has_unanswered_offer() const noexcept { return !offers_.empty(); }

 private:
  bool on_header(const FrameHeader& header, ByteReader& body);
  void on_withdraw(std::uint64_t offer);
  /// False if `op` does not fit, in which case it has failed.
  bool try_match(Parcel& parcel, RecvOp& op);
  void match_waiting(Parcel& parcel);
  /// Fails its receive, and returns it to the queue.
  void unmatch(Parcel& parcel, const Error& error);
  /// The parcel is about to leave the queue.
  void unqueue(Parcel& parcel);
  void throw_away(Parcel& parcel, FrameType answer);
  void deliver(Parcel& first);
  /// Queues a message that was delivered but never taken. `revisit` then matches it.
  void requeue(Message&& message, const Provenance& provenance);
  /// For a parcel that went back to the queue or got another receive. It only notes that down, so
  /// it is safe in the middle of a walk over the parcels.
  void revisit_later(Parcel& parcel);
  /// Matches and advances those parcels, oldest first. Within itself it does nothing.
  void revisit();

  /// Takes the next step that the parcel's stage and receive allow.
  void advance(Parcel& parcel);
  void fetch(Parcel& parcel);
  void accept(Parcel& parcel);
  void on_whole(Parcel& parcel);
  [[nodiscard]] Device side_of(const Parcel& parcel) const;
  [[nodiscard]] Parcel* find_moving(std::uint64_t offer) const;
  [[nodiscard]] Parcel* find(std::uint64_t sequence) const;
  [[nodiscard]] Parcel* parcel_of(const RecvOp& op) const;
  /// False if the payload is already where it is wanted.
  bool convert(Parcel& parcel, const std::shared_ptr<const Allocator>& allocator);
  void run_on_worker_for(Parcel& parcel, const std::shared_ptr<const Allocator>& allocator);
  struct Errand;
  /// These three run without the lock: on the worker, or in its place if there is no thread.
  void run_errands();
  void fail_errands();
  /// False if its stream is not ready yet.
  bool run_errand(const Errand& errand);
  void on_placed(Parcel& parcel, const Placement& placement, Result<std::vector<Tensor>>& made);
  /// There is no memory or no thread for the parcel.
  void on_shortage(Parcel& parcel, const Error& cause);

  Parcel& new_parcel();
  void recycle(Parcel& parcel) noexcept;

  Session& session_;
  Matcher matcher_;
  std::vector<FlowAction> flow_;
  std::uint64_t next_uses_want_ = 0;
  /// Queued offers that have had no answer, oldest first.
  std::deque<Parcel*> offers_;
  /// Accepted offers whose payload is not whole yet, oldest first.
  std::deque<Parcel*> moving_;
  Parcel* filling_ = nullptr;
  std::size_t payload_left_ = 0;
  std::size_t prefetched_ = 0;
  bool refusing_ = false;
  /// By sequence number.
  std::set<std::uint64_t> to_revisit_;
  bool revisiting_ = false;
  /// Parcels that will never be delivered, but whose memory the link or a channel may still write.
  List<Arrival> doomed_;
  List<Arrival> spare_;
  /// One worker runs them all, however many messages wait for it.
  std::list<std::shared_ptr<const Errand>> errands_;
  bool running_errands_ = false;
};

}  // namespace manyworld::detail
