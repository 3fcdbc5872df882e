// The receiving half of a session: how a payload gets to the memory where it is wanted.
//
// It arrives on one side: in host memory, or on the world's GPU. There it lands directly in the
// buffers of a `recv_into`, or in what the allocator made for an offer. Otherwise it lands in a
// pool, and is copied on if need be. The program's allocator, CUDA and large copies run on a
// worker.
#include <algorithm>
#include <thread>

#include "worlds/runtime/inbound.hpp"
#include "worlds/runtime/placement.hpp"
#include "worlds/runtime/session.hpp"

namespace manyworld::detail {

using Stage = Parcel::Stage;

/// A placement, and the state in which its parcel was left.
struct Inbound::Errand {
  Placement placement;
  std::uint64_t sequence;
  bool whole;
  bool in_place;
  Device side;
};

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

Device Inbound::side_of(const Parcel& parcel) const {
  const bool on_gpu = parcel.route == session_.routes().gpu.route;
  return on_gpu ? session_.context().communicator.device() : Device{};
}

void Inbound::fetch(Parcel& parcel) {
  const Context& context = session_.context();
  const RecvOp* op = parcel.op();
  const Device side = side_of(parcel);
  const bool stays = parcel.wanted_on(side);
  const auto& allocator = op != nullptr ? op->allocator : context.settings.allocator;
  parcel.in_place = parcel.can_land_in_place(side);
  const bool plain = side.type == DeviceType::cpu && stays && !allocator;
  if (parcel.in_place ? op->buffers_free != nullptr : !plain) {
    parcel.stage = Stage::allocating;
    return run_on_worker_for(parcel, stays ? allocator : nullptr);
  }
  try {
    if (!parcel.in_place) parcel.land_on_host(context.memory);
  } catch (const Exception& error) {
    return on_shortage(parcel, error.error());
  }
  accept(parcel);
}

void Inbound::accept(Parcel& parcel) {
  parcel.stage = Stage::moving;
  if (moving_.empty()) session_.note_transfer();
  moving_.push_back(&parcel);
  session_.writer().queue(FrameType::accept, parcel.offer);
  session_.channels().start(parcel.route, Direction::incoming, parcel.offer, parcel.destination());
}

Parcel* Inbound::find_moving(std::uint64_t offer) const {
  const auto found = std::ranges::find(moving_, offer, &Parcel::offer);
  return found != moving_.end() ? *found : nullptr;
}

Parcel* Inbound::find(std::uint64_t sequence) const {
  const auto is_it = [&](const Arrival& arrival) { return arrival.sequence == sequence; };
  Arrival* found = matcher_.matched().find(is_it);
  return static_cast<Parcel*>(found != nullptr ? found : matcher_.queued().find(is_it));
}

void Inbound::on_payload(std::size_t bytes) {
  Parcel& parcel = *filling_;
  parcel.cursor.advance(bytes);
  payload_left_ -= bytes;
  if (parcel.offer != 0) session_.note_transfer();
  if (parcel.cursor.passed() == parcel.description.payload_bytes) on_whole(parcel);
}

void Inbound::on_transfer_finished(std::uint64_t offer) {
  session_.note_transfer();
  on_whole(*find_moving(offer));
}

void Inbound::on_whole(Parcel& parcel) {
  Tally& tally = session_.tally();
  ++tally.messages_received;
  tally.on(parcel.route).received += parcel.description.payload_bytes;
  if (parcel.offer != 0) {
    moving_.erase(std::ranges::find(moving_, &parcel));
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
    if (parcel.description.payload_bytes <= max_copy_under_lock && parcel.wanted_on({}) &&
        std::ranges::all_of(parcel.tensors, on_cpu)) {
      for (std::size_t i = 0; i < parcel.tensors.size(); ++i) {
        copy_elements(op->value.tensors[i], parcel.tensors[i]);
      }
      parcel.in_place = true;
      return false;
    }
  } else if (allocator ? allocator.get() == parcel.made_by : parcel.on_own_devices()) {
    return false;
  }
  parcel.stage = Stage::converting;
  run_on_worker_for(parcel, allocator);
  return true;
}

void Inbound::run_on_worker_for(Parcel& parcel, const std::shared_ptr<const Allocator>& allocator) {
  Placement placement{session_.context().memory, parcel.description.specs, parcel.tensors,
                      allocator};
  if (const RecvOp* op = parcel.op(); op != nullptr && op->into) {
    placement.buffers = op->value.tensors;
    if (parcel.whole || parcel.in_place) placement.buffers_free = op->buffers_free;
  }
  errands_.push_back(std::make_shared<const Errand>(Errand{
      std::move(placement), parcel.sequence, parcel.whole, parcel.in_place, side_of(parcel)}));
  if (std::exchange(running_errands_, true)) return;
  const std::shared_ptr<Session> keeps_alive = session_.shared_from_this();
  run_on_worker_or([this, keeps_alive] { run_errands(); }, [this, keeps_alive] { fail_errands(); });
}

void Inbound::run_errands() {
  for (std::shared_ptr<const Errand> unready;;) {
    std::shared_ptr<const Errand> errand;
    session_.with_lock([&] {
      // Its stream is polled from the back of the queue, so that it holds up no other receive.
      if (unready) errands_.push_back(std::exchange(unready, nullptr));
      running_errands_ = !errands_.empty();
      if (!running_errands_) return;
      errand = std::move(errands_.front());
      errands_.pop_front();
    });
    if (!errand) return;
    if (run_errand(*errand)) continue;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    unready = std::move(errand);
  }
}

void Inbound::fail_errands() {
  session_.with_lock([&] {
    running_errands_ = false;
    const auto errands = std::exchange(errands_, {});
    // Newest first, since a receive can fail alone only if no later one of its tag is matched.
    for (auto errand = errands.rbegin(); errand != errands.rend(); ++errand) {
      if (Parcel* parcel = find((*errand)->sequence)) on_shortage(*parcel, no_thread_error());
    }
  });
}

bool Inbound::run_errand(const Errand& errand) {
  const Placement& placement = errand.placement;
  Result<std::vector<Tensor>> made = std::vector<Tensor>();
  bool holding = false;
  try {
    const bool ready = !placement.buffers_free || placement.buffers_free->fired();
    // The parcel may be gone by now. Only a copy into the program's buffers keeps a receive that
    // fails from ending.
    bool wanted = false;
    session_.with_lock([&] {
      wanted = find(errand.sequence) != nullptr;
      holding = wanted && ready && errand.whole && placement.buffers;
      if (holding) session_.hold();
    });
    if (!wanted || !ready) return !wanted;
    if (!errand.in_place) {
      made = errand.whole ? placement.finish() : placement.make_landing(errand.side);
    }
  } catch (const Exception& error) {
    made = error.error();
  } catch (const std::exception& error) {
    made = Error{.code = Errc::resource_exhausted, .cause = error.what()};
  }
  session_.with_lock([&] {
    if (Parcel* found = find(errand.sequence)) on_placed(*found, placement, made);
    if (holding) session_.let_go();
  });
  return true;
}

void Inbound::on_placed(Parcel& parcel, const Placement& placement,
                        Result<std::vector<Tensor>>& made) {
  if (!made) return on_shortage(parcel, made.error());
  if (parcel.whole && placement.buffers) {
    parcel.in_place = true;
  } else {
    parcel.tensors = std::move(*made);
    parcel.made_by = placement.allocator.get();
  }
  if (!parcel.whole) return accept(parcel);
  parcel.stage = Stage::landed;
  advance(parcel);
}

void Inbound::on_shortage(Parcel& parcel, const Error& cause) {
  const Error error = session_.error(cause.code, "cannot take a message from rank ",
                                     session_.rank(), ": ", cause.cause);
  parcel.stage = parcel.whole ? Stage::landed : Stage::offered;
  parcel.in_place = false;
  if (!parcel.whole) parcel.tensors.clear();
  // Normally the receive fails and the message waits for the next one.
  if (parcel.op() != nullptr && Matcher::successor(parcel) == nullptr && !refusing_) {
    unmatch(parcel, error);
    if (!parcel.whole && parcel.withdraw_asked) return throw_away(parcel, FrameType::withdrawn);
    if (!parcel.whole) {
      offers_.insert(std::ranges::upper_bound(offers_, parcel.sequence, {}, &Parcel::sequence),
                     &parcel);
    }
    revisit_later(parcel);
    return revisit();
  }
  // An inbox would stall behind it, and later receives would overtake it. So it counts as a gap.
  parcel.whole = false;
  session_.end(error);
  end();
  session_.release_if_idle();
}

}  // namespace manyworld::detail
