// The sending half of a session: how a send with GPU tensors gets ready to go.
//
// It is held in the queue until its stream has reached it, so that nothing is offered, launched or
// timed while a kernel still writes it. Then its tensors are brought to one side: all on the
// world's GPU if the session has a route for that, and otherwise all in host memory. One worker per
// session does this, and only for sends that need waiting or copying.
#include <algorithm>
#include <thread>

#include "worlds/runtime/outbound.hpp"
#include "worlds/runtime/session.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;
using SendStage = SendOp::Stage;

/// Events are polled, since a thread that waits for one would hold up sends on other streams.
constexpr std::size_t max_polled_sends = 64;

Device side_for(const SendOp& op, const Session& session) {
  std::size_t gpu_bytes = 0;
  for (const Tensor& tensor : op.tensors) gpu_bytes += on_cpu(tensor) ? 0 : tensor.nbytes();
  const bool mostly_gpu = gpu_bytes != 0 && gpu_bytes >= op.payload_bytes - gpu_bytes;
  return session.routes().gpu.route && mostly_gpu ? session.context().communicator.device()
                                                  : Device{};
}

bool can_go_from(const Tensor& tensor, Device side) {
  return tensor.nbytes() == 0 || (tensor.is_contiguous() && same_place(tensor.device(), side));
}

std::vector<Tensor> brought_to(Device side, std::span<const Tensor> tensors, const Memory& memory) {
  std::vector<Tensor> payload(tensors.begin(), tensors.end());
  for (Tensor& tensor : payload) {
    if (can_go_from(tensor, side)) continue;
    Tensor copy = side.type == DeviceType::cpu
                      ? memory.pinned(tensor.shape(), tensor.dtype(), open_gpu(tensor.device()))
                      : memory.on_gpu(tensor.shape(), tensor.dtype());
    copy_tensor(copy, tensor);
    tensor = std::move(copy);
  }
  return payload;
}

}  // namespace

void Outbound::look_at_held_sends() {
  for (const Ref<SendOp>& op : std::exchange(newly_held_, {})) {
    if (op->ended()) continue;
    const Device side = side_for(*op, session_);
    if (side.type != DeviceType::cpu) session_.channels().prepare(*session_.routes().gpu.route);
    const auto stays = [&](const Tensor& tensor) { return can_go_from(tensor, side); };
    if (!op->written && std::ranges::all_of(op->tensors, stays)) {
      let_depart(*op, side);
    } else {
      held_.push_back(op);
    }
  }
  if (held_.empty() || std::exchange(preparing_, true)) return;
  const std::shared_ptr<Session> keeps_alive = session_.shared_from_this();
  run_on_worker_or([this, keeps_alive] { prepare_held_sends(); },
                   [this, keeps_alive] { fail_held_sends(); });
}

void Outbound::fail_held_sends() {
  session_.with_lock([&] {
    preparing_ = false;
    for (const Ref<SendOp>& op : std::exchange(held_, {})) {
      if (op->ended() || !op->held) continue;
      queue_.remove(*op);
      fail_unprepared(*op, no_thread_error());
    }
  });
}

void Outbound::fail_unprepared(SendOp& op, const Error& cause) {
  fail_alone(
      op, session_.error(cause.code, "cannot send to rank ", session_.rank(), ": ", cause.cause));
}

void Outbound::let_depart(SendOp& op, Device side) {
  const bool on_gpu = side.type != DeviceType::cpu;
  op.stage = SendStage::queued;
  op.on_gpu = on_gpu;
  op.price(!on_gpu && session_.context().communicator.inlines(op.payload_bytes));
  queue_.unhold(op);
}

void Outbound::prepare_held_sends() {
  TimePoint busy_at = Clock::now();
  for (;;) {
    std::vector<Ref<SendOp>> sends;
    session_.with_lock([&] {
      std::erase_if(held_, [](const Ref<SendOp>& op) { return op->ended() || !op->held; });
      const auto count = static_cast<std::ptrdiff_t>(std::min(held_.size(), max_polled_sends));
      sends.assign(held_.begin(), held_.begin() + count);
      preparing_ = !sends.empty();
    });
    if (sends.empty()) return;
    for (const Ref<SendOp>& op : sends) {
      if (try_to_prepare(*op)) busy_at = Clock::now();
    }
    const Duration quiet = Clock::now() - busy_at;
    if (quiet > 50us) std::this_thread::sleep_for(std::min<Duration>(quiet / 16, 500us));
  }
}

bool Outbound::try_to_prepare(SendOp& op) {
  const Device side = side_for(op, session_);
  std::vector<Tensor> payload;
  std::optional<Error> failure;
  try {
    if (op.written && !op.written->fired()) return false;
  } catch (const Exception& error) {
    failure = error.error();
  }

  bool wanted = false;
  session_.with_lock([&] {
    wanted = !op.ended();
    if (!wanted) return;
    op.stage = SendStage::copying;
    copying_ = &op;
    session_.hold();
  });
  if (!wanted) return true;
  try {
    if (!failure) payload = brought_to(side, op.tensors, session_.context().memory);
  } catch (const Exception& error) {
    failure = error.error();
  }

  session_.with_lock([&] {
    if (!session_.ended()) {
      copying_ = nullptr;
      const bool too_large = !op.size.within(peer_limits_);
      if (op.withdrawing || failure || too_large) queue_.remove(op);
      if (op.withdrawing) {
        give_up(op, *op.withdrawing);
      } else if (too_large) {
        refuse(op);
      } else if (failure) {
        fail_unprepared(op, *failure);
      } else {
        op.replace_payload(std::move(payload));
        let_depart(op, side);
      }
    }
    session_.let_go();
  });
  return true;
}

}  // namespace manyworld::detail
