// What happens when the Work of a send or a receive is dropped with its result untaken.
#include "worlds/runtime/dropped_work.hpp"

#include <thread>

#include "worlds/runtime/session.hpp"

namespace manyworld::detail {
namespace {

/// Lets another thread finish its step of I/O, or a channel its transfer.
void let_others_run() { std::this_thread::sleep_for(std::chrono::microseconds(20)); }

}  // namespace

void abandon_send(SendOp& op) {
  Session& session = *op.session;
  session.on_work_dropped(op);
  if (!op.copies_if_dropped || op.ended()) return;
  Result<std::vector<Tensor>> copies = op.copy_tensors(session.context().memory);
  while (!session.switch_to_copies(op, copies)) let_others_run();
}

void abandon_receive(RecvOp& op, bool detached) {
  Session& session = *op.session;
  std::vector<TensorSpec> specs;
  BufferUse use = session.on_work_dropped(op, detached, specs);
  for (; use == BufferUse::busy; use = session.free_buffers(op)) let_others_run();
  if (use == BufferUse::none) return;
  session.replace_buffers(op, copies_of(op.value.tensors, session.context().memory),
                          std::move(specs));
}

}  // namespace manyworld::detail
