// What a session does when the Work of a send or a receive is dropped.
//
// The program can no longer learn when such an operation ends. So by the time that the drop
// returns, the operation has stopped using the program's memory, and no message is lost unseen.
#include <thread>

#include "worlds/runtime/session.hpp"
#include "worlds/runtime/slot.hpp"

namespace manyworld::detail {
namespace {

/// Lets another thread finish its step of I/O, or a channel its transfer.
void pause_unlocked(Lock& lock) {
  lock.unlocked([] { std::this_thread::sleep_for(std::chrono::microseconds(20)); });
}

Result<std::vector<Tensor>> try_to_copy(const std::function<std::vector<Tensor>()>& copy) {
  try {
    return copy();
  } catch (const Exception& failure) {
    return failure.error();
  }
}

}  // namespace

void Session::unreport(Pending& pending) noexcept {
  pending.abandoned = true;
  if (std::exchange(pending.reports_loss, false)) --notice.reports;
}

void Session::abandon(SendOp& op) {
  Lock lock(mutex_);
  release_burst(lock);
  mark_dropped(op);
  slot_->settle(lock);
  if (op.copies_if_dropped && !op.ended()) stop_reading_tensors(op, lock);
}

void Session::adopt_dropped(SendOp& op) {
  enqueue(op);
  mark_dropped(op);
  if (!op.ended()) wake_for_deadline(op.deadline);
}

void Session::mark_dropped(SendOp& op) {
  unreport(op);
  const Error* failure = op.ended() ? op.failure() : nullptr;
  if (failure == nullptr || failure->code == Errc::cancelled) return;
  slot_->count_lost_send(*failure);
  if (failure->code != Errc::closed && failure->code != Errc::peer_left) end_for_gap(*failure);
}

void Session::stop_reading_tensors(SendOp& op, Lock& lock) {
  const auto reads_tensors = [&] { return !op.ended() && !op.moved; };
  Result<std::vector<Tensor>> copies = std::vector<Tensor>();
  if (reads_tensors() && op.stage != SendOp::Stage::writing) {
    copies = lock.unlocked(
        [&] { return try_to_copy([&] { return op.copy_tensors(context_.memory); }); });
  }
  if (!copies && reads_tensors()) end_for_gap(copies.error());
  for (; reads_tensors(); pause_unlocked(lock)) {
    if (!ended() && outbound_.switch_to_copies(op, *copies, writing_)) break;
    leave_park();
    slot_->settle(lock);
  }
  slot_->settle(lock);
}

void Session::abandon(RecvOp& op, bool detached) {
  Lock lock(mutex_);
  release_burst(lock);
  unreport(op);
  if (!detached) {
    if (op.ended()) {
      if (op.failure() == nullptr && !op.into)
        inbound_.put_back(std::move(op.value), op.provenance);
    } else if (op.into && op.matched) {
      stop_writing_buffers(op, lock);
    } else {
      inbound_.drop(op);
    }
    slot_->revive(shared_from_this());
    if (slot_->found_spent() && inbound_.queued() != 0) {
      context_.write_log(LogLevel::warning, "a message from rank ", rank_,
                         " is lost: its receive was dropped after the rank's loss had been taken");
    }
  }
  slot_->settle(lock);
}

void Session::stop_writing_buffers(RecvOp& op, Lock& lock) {
  // Another thread's read, a worker's copy and a channel's transfer cannot be moved elsewhere.
  Parcel* parcel = nullptr;
  while (!op.ended() && (reading_ || (parcel = inbound_.movable_parcel(op)) == nullptr)) {
    leave_park();
    slot_->settle(lock);
    pause_unlocked(lock);
  }
  if (op.ended() && op.failure() != nullptr) return;
  if (!op.ended() && !parcel->in_place) return inbound_.drop_into(op, {});

  // What has come so far is in the buffers. The link is not read while they are copied.
  const bool pauses_link = !op.ended();
  if (pauses_link) reading_ = true;
  Result<std::vector<Tensor>> copies = lock.unlocked(
      [&] { return try_to_copy([&] { return copies_of(op.value.tensors, context_.memory); }); });
  if (pauses_link) reading_ = false;
  if (!copies) {
    lose(cat("there was no memory to keep the message of a dropped recv_into: ",
             copies.error().cause));
  } else if (!op.ended()) {
    inbound_.drop_into(op, std::move(*copies));
  } else if (op.failure() == nullptr) {
    op.value.tensors = std::move(*copies);
    inbound_.put_back(std::move(op.value), op.provenance);
  }
  release_if_idle();
}

}  // namespace manyworld::detail
