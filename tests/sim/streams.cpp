// Moves bytes over a session's stream for collectives, and checks them.
#include "streams.hpp"

#include <cstring>

#include "simulation.hpp"
#include "worlds/runtime/session.hpp"

namespace manyworld::detail::sim {
namespace {

/// What the stream of `epoch` has at that place.
ConstBytes stream_bytes(std::uint64_t epoch, std::size_t offset, std::size_t size) {
  return random_bytes(epoch * 131 + offset, size);
}

void post_transfer(SessionRecord& session, bool incoming) {
  auto size = rng().among<std::size_t>({1, 100, 100, 3000, bulk_payload_bytes});
  size = std::min(size, plan().link_capacity);
  StreamRecord& transfer = simulation().streams.emplace_back();
  transfer.session = &session;
  transfer.incoming = incoming;
  transfer.epoch = session.stream.epoch;
  std::size_t& posted = incoming ? session.stream.expected : session.stream.sent;
  transfer.offset = std::exchange(posted, posted + size);
  const Bytes memory = transfer.buffer.allocate(size);
  if (!incoming) {
    std::memcpy(memory.data(), stream_bytes(transfer.epoch, transfer.offset, size).data(), size);
  }
  session.owner->log(incoming ? "expects " : "streams ", size, " bytes with ",
                     session.peer().who());

  auto& operation = *new StreamOp(memory, std::nullopt);
  transfer.operation = Ref<OperationOf<void>>(operation);
  if (incoming) {
    session.session->receive_on_stream(transfer.epoch, operation);
  } else {
    session.session->send_on_stream(transfer.epoch, operation);
  }
  if (rng().one_in(2)) session.session->poll_link(operation);
  if (rng().one_in(4)) session.session->unpark();
  operation.drop_reference();
  session.owner->process().unfinished_streams.push_back(&transfer);
}

}  // namespace

void close_stream(SessionRecord& session) {
  if (std::exchange(session.stream.epoch, 0) == 0) return;
  session.owner->log("closes its stream with ", session.peer().who());
  session.session->close_stream();
}

void act_on_stream(SessionRecord& session) {
  const SessionRecord* other_end = session.other_end();
  const std::uint64_t theirs = other_end != nullptr ? other_end->stream.last_epoch : 0;
  auto& stream = session.stream;
  if (theirs > stream.last_epoch || rng().one_in(10)) close_stream(session);
  if (stream.epoch == 0) {
    const std::uint64_t epoch = std::max(stream.last_epoch + 1, theirs);
    stream = {epoch, epoch};
    session.owner->log("opens its stream with ", session.peer().who(), " for epoch ", epoch);
    session.session->open_stream(epoch);
  }
  post_transfer(session, rng().one_in(2));
}

void check_streams(Process& process) {
  std::erase_if(process.unfinished_streams, [](StreamRecord* transfer) {
    if (!transfer->operation->ended()) return false;
    const SessionRecord& session = *transfer->session;
    const ConstBytes bytes = transfer->buffer.bytes();
    if (transfer->operation->failure() != nullptr) {
      count(Counter::stream_cut_off);
      require(!session.live() || session.stream.epoch != transfer->epoch,
              Promise::survivors_carry_on, session.owner->who(),
              " failed a transfer on an open stream");
    } else if (transfer->incoming) {
      count(Counter::stream_transfer);
      const ConstBytes sent = stream_bytes(transfer->epoch, transfer->offset, bytes.size());
      require(std::memcmp(bytes.data(), sent.data(), sent.size()) == 0, Promise::never_wrong_data,
              session.owner->who(), " got wrong bytes on its stream with ", session.peer().who());
    }
    transfer->buffer.take_back();
    transfer->operation = {};
    return true;
  });
}

bool is_starved(const StreamRecord& transfer) {
  const SessionRecord* sender = transfer.session->other_end();
  return transfer.incoming && transfer.operation.get() != nullptr && sender != nullptr &&
         sender->stream.epoch == transfer.epoch &&
         sender->stream.sent >= transfer.offset + transfer.buffer.bytes().size();
}

}  // namespace manyworld::detail::sim
