// The channel between GPUs on one machine, through staging memory that both processes map.
//
// Each direction has its own staging memory, which its sender owns and grows: two slots, filled and
// drained in turn. Nothing on the GPU ever waits for the peer, and the peer never touches the
// program's tensors, so one that freezes or wakes late harms nothing.
#include <bit>
#include <deque>
#include <optional>
#include <vector>

#include "channel/cuda_ipc/staging.hpp"
#include "channel/gpu_channels.hpp"
#include "channel/gpu_pieces.hpp"
#include "channel/threaded_channel.hpp"
#include "link/rendezvous.hpp"
#include "link/wire.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t slots = 2;
constexpr std::size_t min_slot_bytes = std::size_t{1} << 20U;
/// Two processes on one GPU pay for a context switch at each hand-over, so slots are large.
constexpr std::size_t max_slot_bytes = std::size_t{64} << 20U;

enum class IpcControl : std::uint8_t {
  ask_ticket,  ///< To the receiver: new staging memory is coming.
  ticket,
  staging,  ///< Its descriptor has been delivered. With its size.
  filled,   ///< With the bytes in the next slot.
  drained,
};

/// What is left of a transfer.
class Remainder {
 public:
  explicit Remainder(Transfer transfer) : transfer_(std::move(transfer)) {
    for (const Bytes piece : transfer_.pieces) bytes_ += piece.size();
  }

  [[nodiscard]] std::uint64_t id() const noexcept { return transfer_.id; }
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

  /// Appends its next `bytes` to `taken`.
  void take(std::size_t bytes, std::vector<Bytes>& taken) {
    for (bytes_ -= bytes; bytes != 0; bytes -= taken.back().size()) {
      Bytes& piece = transfer_.pieces[next_];
      taken.push_back(piece.first(std::min(piece.size(), bytes)));
      piece = piece.subspan(taken.back().size());
      if (piece.empty()) ++next_;
    }
  }

 private:
  Transfer transfer_;
  std::size_t next_ = 0;
  std::size_t bytes_ = 0;
};

/// One direction. Only its worker touches the staging memory.
struct IpcQueue {
  /// What fits in `limit`: a part of the oldest transfer, or else as many whole ones as possible,
  /// since each hand-over can cost a context switch.
  [[nodiscard]] std::size_t bytes_within(std::size_t limit) const noexcept {
    std::size_t bytes = 0;
    for (const Remainder& transfer : transfers) {
      if (bytes + transfer.bytes() > limit) return bytes != 0 ? bytes : limit;
      bytes += transfer.bytes();
    }
    return bytes;
  }
  [[nodiscard]] std::size_t slot_bytes() const noexcept {
    return stagings.empty() ? 0 : stagings.back()->memory().size() / slots;
  }
  Bytes next_slot(std::size_t bytes) {
    return stagings.back()->memory().subspan(slots_used++ % slots * slot_bytes(), bytes);
  }
  void switch_to(std::unique_ptr<Staging> larger) {
    stagings.push_back(std::move(larger));
    slots_used = 0;
  }

  std::deque<Remainder> transfers;
  bool has_worker = false;
  /// The last is in use. The others stay mapped while the session lasts, since an unmap may wait
  /// for the program's kernels.
  std::vector<std::unique_ptr<Staging>> stagings;
  std::size_t slots_used = 0;
};

class CudaIpcChannel final : public ThreadedChannel {
 public:
  CudaIpcChannel(ChannelSetup channel_setup, const Gpu& gpu)
      : ThreadedChannel(std::move(channel_setup)), gpu_(gpu) {
    const std::lock_guard lock(mutex);
    ensure_worker(out_, &CudaIpcChannel::send_step);
  }
  CudaIpcChannel(const CudaIpcChannel&) = delete;
  CudaIpcChannel& operator=(const CudaIpcChannel&) = delete;
  ~CudaIpcChannel() override {
    abort();
    join_workers();
  }

  void start(Direction direction, Transfer transfer) override {
    const std::lock_guard lock(mutex);
    (direction == Direction::outgoing ? out_ : in_).transfers.emplace_back(std::move(transfer));
    if (direction == Direction::outgoing) ensure_worker(out_, &CudaIpcChannel::send_step);
  }

  bool on_control(ByteReader& control) override {
    const std::lock_guard lock(mutex);
    const auto kind = control.get<IpcControl>();
    if (kind == IpcControl::ticket) {
      ticket_ =
          Ticket{control.get<std::uint64_t>(), control.get<std::uint64_t>(), control.get<bool>()};
      changed.notify_all();
      return true;
    }
    if (kind == IpcControl::drained) {
      changed.notify_all();
      if (full_slots_ == 0) return false;
      --full_slots_;
      return true;
    }
    requests_.push_back({kind, control.get<std::uint64_t>()});
    ensure_worker(in_, &CudaIpcChannel::receive_step);
    return kind <= IpcControl::filled && requests_.size() <= slots + 2;
  }

 private:
  struct PeerRequest {
    IpcControl kind;
    std::size_t bytes;
  };
  /// Returns false when the queue has nothing to do.
  using Step = bool (CudaIpcChannel::*)(UniqueLock&);

  void ensure_worker(IpcQueue& queue, Step step) {
    if (failed() || std::exchange(queue.has_worker, true)) return;
    spawn([this, &queue, step](UniqueLock& lock) {
      while (!failed() && (this->*step)(lock)) {
      }
      queue.has_worker = false;
    });
  }

  /// Moves the next `bytes` of the queue's transfers to or from the next slot.
  void move(UniqueLock& lock, Direction direction, std::size_t bytes) {
    const bool outgoing = direction == Direction::outgoing;
    IpcQueue& queue = outgoing ? out_ : in_;
    std::vector<Bytes> pieces;
    std::vector<std::uint64_t> finished;
    for (std::size_t left = bytes; left != 0;) {
      Remainder& transfer = queue.transfers.front();
      const std::size_t share = std::min(left, transfer.bytes());
      transfer.take(share, pieces);
      left -= share;
      if (transfer.bytes() != 0) break;
      finished.push_back(transfer.id());
      queue.transfers.pop_front();
    }
    start_using_memory();
    const bool copied = unlocked(lock, [&] {
      (outgoing ? pack_pieces : unpack_pieces)(gpu_, pieces, queue.next_slot(bytes).data());
    });
    stop_using_memory(lock);
    if (!copied) return;
    unlocked(lock, [&] {
      send_control(outgoing ? IpcControl::filled : IpcControl::drained, std::uint64_t{bytes});
      for (const std::uint64_t id : finished) setup.host->finished(direction, id);
      if (finished.empty()) setup.host->progressed(direction);
    });
  }

  bool send_step(UniqueLock& lock) {
    const std::size_t left = out_.transfers.empty() ? 0 : out_.transfers.front().bytes();
    const std::size_t wanted = std::bit_ceil(std::clamp(left, min_slot_bytes, max_slot_bytes));
    if (out_.slot_bytes() < wanted) {
      if (await(lock, [&] { return full_slots_ == 0; })) grow(lock, wanted);
      return true;
    }
    if (left == 0) return false;
    if (!await(lock, [&] { return full_slots_ < slots; })) return false;
    ++full_slots_;
    move(lock, Direction::outgoing, out_.bytes_within(out_.slot_bytes()));
    return true;
  }

  void grow(UniqueLock& lock, std::size_t slot_bytes) {
    const bool first = out_.stagings.empty();
    unlocked(lock, [&] {
      send_control(IpcControl::ask_ticket, std::uint64_t{0});
      out_.switch_to(Staging::create(gpu_, slots * slot_bytes));
    });
    if (!await(lock, [&] { return ticket_.has_value(); })) return;
    const Ticket ticket = *std::exchange(ticket_, {});
    unlocked(lock, [&] {
      Rendezvous::deliver(Rendezvous::visit(ticket, setup.socket_directory), ticket,
                          out_.stagings.back()->share());
      send_control(IpcControl::staging, std::uint64_t{slots * out_.slot_bytes()});
      if (first) setup.host->connected();
    });
  }

  bool receive_step(UniqueLock& lock) {
    if (requests_.empty()) return false;
    const PeerRequest request = requests_.front();
    requests_.pop_front();
    if (request.kind == IpcControl::filled && request.bytes != 0 &&
        request.bytes <= in_.slot_bytes() && request.bytes == in_.bytes_within(request.bytes)) {
      move(lock, Direction::incoming, request.bytes);
      return true;
    }
    return unlocked(lock, [&] {
      if (request.kind == IpcControl::ask_ticket) {
        const Ticket& ticket = rendezvous_.emplace(setup.socket_directory).ticket();
        send_control(IpcControl::ticket, ticket.name, ticket.secret, ticket.in_directory);
      } else if (request.kind == IpcControl::staging && rendezvous_ &&
                 request.bytes > slots * in_.slot_bytes()) {
        in_.switch_to(Staging::import(gpu_, rendezvous_->collect().descriptor, request.bytes));
        rendezvous_.reset();
      } else {
        throw_error(Errc::peer_lost, "it broke the protocol");
      }
    });
  }

  const Gpu& gpu_;
  IpcQueue out_;
  std::optional<Ticket> ticket_;
  std::size_t full_slots_ = 0;
  IpcQueue in_;
  std::deque<PeerRequest> requests_;
  std::optional<Rendezvous> rendezvous_;
};

}  // namespace

std::shared_ptr<Channel> make_cuda_ipc_channel(ChannelSetup setup, const Gpu& gpu) {
  return std::make_shared<CudaIpcChannel>(std::move(setup), gpu);
}

}  // namespace manyworld::detail
