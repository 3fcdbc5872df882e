// The receiving half of a session: how a payload gets to the memory where it is wanted.
//
// It lands directly in the buffers of a `recv_into`, or in what the allocator made for an offer.
// Otherwise it lands in the pool, and is copied on if need be. The program's allocator and large
// copies run on workers.
#include "worlds/inbound.hpp"
#include "worlds/session.hpp"

namespace manyworld::detail {

using Stage = Parcel::Stage;

void Inbound::advance(Parcel& parcel) {
  const RecvOp* op = parcel.op();
  if (op == nullptr) return;
  if (parcel.stage == Stage::offered) {
    fetch(parcel);
  } else if (parcel.stage == Stage::landed && !convert(parcel, op->allocator)) {
    parcel.stage = Stage::ready;
    deliver(parcel);
  }
}

void Inbound::fetch(Parcel& parcel) {
  const Context& context = session_.context();
  const auto& allocator =
      parcel.op() != nullptr ? parcel.op()->allocator : context.settings.allocator;
  if (allocator) {
    parcel.stage = Stage::allocating;
    return run_on_worker_for(parcel, allocator);
  }
  try {
    parcel.land(*context.pool);
  } catch (const Exception& error) {
    return on_no_memory(parcel, error.error());
  }
  accept(parcel);
}

void Inbound::accept(Parcel& parcel) {
  parcel.stage = Stage::moving;
  if (moving_.empty()) session_.note_transfer();
  moving_.push_back(&parcel);
  session_.writer().queue(FrameType::accept, parcel.offer);
  session_.start_transfer(Direction::incoming, parcel.offer, parcel.destination());
}

void Inbound::on_payload(std::size_t bytes) {
  Parcel& parcel = *filling_;
  parcel.cursor.advance(bytes);
  payload_left_ -= bytes;
  if (parcel.offer != 0) session_.note_transfer();
  if (parcel.cursor.passed() == parcel.description.payload_bytes) {
    on_whole(parcel, session_.link_route());
  }
}

void Inbound::on_transfer_finished() {
  session_.note_transfer();
  on_whole(*moving_.front(), session_.route());
}

void Inbound::on_whole(Parcel& parcel, Route route) {
  Tally& tally = session_.tally();
  ++tally.messages_received;
  tally.on(route).received += parcel.description.payload_bytes;
  if (parcel.offer != 0) {
    moving_.pop_front();
    session_.writer().queue(FrameType::done, parcel.offer);
  }
  if (parcel.discarded) {
    doomed_.remove(parcel);
    return recycle(parcel);
  }
  parcel.whole = true;
  parcel.stage = Stage::landed;
  advance(parcel);
}

bool Inbound::convert(Parcel& parcel, const std::shared_ptr<const Allocator>& allocator) {
  constexpr std::size_t max_copy_under_lock = std::size_t{128} << 10U;
  const RecvOp* op = parcel.op();
  if (op != nullptr && op->into) {
    if (parcel.in_place) return false;
    if (parcel.description.payload_bytes <= max_copy_under_lock) {
      copy_tensors(op->value.tensors, parcel.tensors);
      parcel.in_place = true;
      return false;
    }
  } else if (!allocator || allocator.get() == parcel.made_by) {
    return false;
  }
  parcel.stage = Stage::converting;
  run_on_worker_for(parcel, allocator);
  return true;
}

// The job has its own copy of all it needs, since the parcel may be gone when it returns.
void Inbound::run_on_worker_for(Parcel& parcel, const std::shared_ptr<const Allocator>& allocator) {
  // Only a copy into the program's buffers keeps a failed receive from ending.
  if (!allocator) session_.hold();
  run_on_worker([session = session_.shared_from_this(), sequence = parcel.sequence, allocator,
                 specs = parcel.description.specs, from = parcel.tensors,
                 buffers = allocator ? std::vector<Tensor>() : parcel.op()->value.tensors,
                 this]() mutable {
    Result<std::vector<Tensor>> made = std::move(buffers);
    try {
      if (allocator) made = run_allocator(*allocator, specs);
      if (!from.empty()) copy_tensors(*made, from);
    } catch (const Exception& error) {
      made = error.error();
    }
    from.clear();
    session->with_lock([&] {
      on_worker_done(sequence, allocator.get(), made);
      if (!allocator) session->let_go();
    });
  });
}

void Inbound::on_worker_done(std::uint64_t sequence, const Allocator* allocator,
                             Result<std::vector<Tensor>>& made) {
  const auto is_it = [&](const Arrival& arrival) { return arrival.sequence == sequence; };
  Arrival* found = matcher_.matched().find(is_it);
  if (found == nullptr) found = matcher_.queued().find(is_it);
  if (found == nullptr) return;
  auto& parcel = static_cast<Parcel&>(*found);
  if (!made) return on_no_memory(parcel, made.error());

  if (allocator == nullptr) {
    parcel.in_place = true;
  } else {
    parcel.tensors = std::move(*made);
    parcel.made_by = allocator;
  }
  if (parcel.stage == Stage::allocating) return accept(parcel);
  parcel.stage = Stage::landed;
  advance(parcel);
}

void Inbound::on_no_memory(Parcel& parcel, const Error& cause) {
  const Error error = session_.error(Errc::resource_exhausted, "no memory for a message from rank ",
                                     session_.rank(), ": ", cause.cause);
  parcel.stage = parcel.whole ? Stage::landed : Stage::offered;
  if (!parcel.whole) parcel.tensors.clear();
  // Normally the receive fails and the message waits for the next one.
  if (parcel.op() != nullptr && Matcher::successor(parcel) == nullptr && !refusing_) {
    unmatch(parcel, error);
    if (!parcel.whole && parcel.withdraw_asked) return throw_away(parcel, FrameType::withdrawn);
    if (!parcel.whole) {
      offers_.insert(std::ranges::upper_bound(offers_, parcel.sequence, {}, &Parcel::sequence),
                     &parcel);
    }
    match_waiting(parcel);
    return advance(parcel);
  }
  // An inbox would stall behind it, and later receives would overtake it. So it counts as a gap.
  parcel.whole = false;
  session_.end(error);
  end();
  session_.release_if_idle();
}

}  // namespace manyworld::detail
