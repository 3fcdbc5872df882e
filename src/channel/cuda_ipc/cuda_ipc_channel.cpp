// The channel between GPUs on one machine, through staging memory that both processes map.
//
// Each direction has its own staging memory, which its sender owns and grows: two slots, filled and
// drained in turn. Nothing on the GPU ever waits for the peer, and the peer never touches the
// program's tensors, so one that freezes or wakes late harms nothing.
#include <bit>
#include <deque>
#include <optional>

#include "channel/cuda_ipc/staging.hpp"
#include "channel/gpu_channels.hpp"
#include "channel/threaded_channel.hpp"
#include "link/rendezvous.hpp"
#include "link/wire.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t slots = 2;
constexpr std::size_t min_slot_bytes = std::size_t{1} << 20U;
/// Two processes on one GPU pay for a context switch at each hand-over, so slots are large.
constexpr std::size_t max_slot_bytes = std::size_t{64} << 20U;

enum class IpcNote : std::uint8_t {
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

  /// Calls `copy(own, staged)` for equal parts of the transfer and of `slot`, until `slot` is used
  /// up.
  template <class F>
  void pair_with(Bytes slot, F&& copy) {
    bytes_ -= slot.size();
    while (!slot.empty()) {
      Bytes& piece = transfer_.pieces[next_];
      const std::size_t size = std::min(piece.size(), slot.size());
      copy(piece.first(size), slot.first(size));
      slot = slot.subspan(size);
      piece = piece.subspan(size);
      if (piece.empty()) ++next_;
    }
  }

 private:
  Transfer transfer_;
  std::size_t next_ = 0;
  std::size_t bytes_ = 0;
};

/// One direction. Only its worker touches the stream and the staging memory.
struct Lane {
  [[nodiscard]] std::size_t slot_bytes() const noexcept {
    return staging ? staging->memory().size() / slots : 0;
  }
  Bytes next_slot(std::size_t bytes) {
    return staging->memory().subspan(slots_used++ % slots * slot_bytes(), bytes);
  }

  std::deque<Remainder> transfers;
  bool staffed = false;
  std::optional<OwnStream> stream;
  std::unique_ptr<Staging> staging;
  std::size_t slots_used = 0;
};

class CudaIpcChannel final : public ThreadedChannel {
 public:
  CudaIpcChannel(ChannelSetup channel_setup, const Gpu& gpu)
      : ThreadedChannel(std::move(channel_setup)), gpu_(gpu) {
    const std::lock_guard lock(mutex);
    staff(out_, &CudaIpcChannel::send_step);
  }
  CudaIpcChannel(const CudaIpcChannel&) = delete;
  CudaIpcChannel& operator=(const CudaIpcChannel&) = delete;
  ~CudaIpcChannel() override { join_workers(); }

  void start(Direction direction, Transfer transfer) override {
    const std::lock_guard lock(mutex);
    (direction == Direction::outgoing ? out_ : in_).transfers.emplace_back(std::move(transfer));
    if (direction == Direction::outgoing) staff(out_, &CudaIpcChannel::send_step);
  }

  bool on_note(ByteReader& note) override {
    const std::lock_guard lock(mutex);
    const auto kind = note.get<IpcNote>();
    if (kind == IpcNote::ticket) {
      ticket_ = Ticket{note.get<std::uint64_t>(), note.get<std::uint64_t>(), note.get<bool>()};
      changed.notify_all();
      return true;
    }
    if (kind == IpcNote::drained) {
      changed.notify_all();
      return full_slots_ != 0 && full_slots_-- != 0;
    }
    news_.push_back({kind, note.get<std::uint64_t>()});
    staff(in_, &CudaIpcChannel::receive_step);
    return kind <= IpcNote::filled && news_.size() <= slots + 2;
  }

 private:
  struct News {
    IpcNote kind;
    std::size_t bytes;
  };
  /// Returns false when the lane has nothing to do.
  using Step = bool (CudaIpcChannel::*)(Guard&);

  void staff(Lane& lane, Step step) {
    if (aborted || std::exchange(lane.staffed, true)) return;
    spawn([this, &lane, step] {
      Guard lock(mutex);
      if (!lane.stream) unlocked(lock, [&] { lane.stream.emplace(gpu_); });
      while (!aborted && (this->*step)(lock)) {
      }
      lane.staffed = false;
    });
  }

  /// Moves the next `bytes` of the lane's oldest transfer to or from the next slot.
  void move(Guard& lock, Direction direction, std::size_t bytes) {
    const bool outgoing = direction == Direction::outgoing;
    Lane& lane = outgoing ? out_ : in_;
    Remainder& transfer = lane.transfers.front();
    start_using_memory();
    const bool copied = unlocked(lock, [&] {
      const CurrentGpu current(gpu_);
      lane.stream->run([&] {
        transfer.pair_with(lane.next_slot(bytes), [&](Bytes own, Bytes staged) {
          lane.stream->copy((outgoing ? staged : own).data(), (outgoing ? own : staged).data(),
                            own.size());
        });
      });
    });
    stop_using_memory(lock);
    if (!copied) return;
    const std::uint64_t id = transfer.id();
    const bool finished = transfer.bytes() == 0;
    if (finished) lane.transfers.pop_front();
    unlocked(lock, [&] {
      tell(outgoing ? IpcNote::filled : IpcNote::drained, std::uint64_t{bytes});
      finished ? setup.host->finished(direction, id) : setup.host->progressed(direction);
    });
  }

  bool send_step(Guard& lock) {
    const std::size_t left = out_.transfers.empty() ? 0 : out_.transfers.front().bytes();
    const std::size_t wanted = std::bit_ceil(std::clamp(left, min_slot_bytes, max_slot_bytes));
    if (out_.slot_bytes() < wanted) {
      changed.wait(lock, [&] { return aborted || full_slots_ == 0; });
      if (!aborted) grow(lock, wanted);
      return true;
    }
    if (left == 0) return false;
    changed.wait(lock, [&] { return aborted || full_slots_ < slots; });
    if (aborted) return false;
    ++full_slots_;
    move(lock, Direction::outgoing, std::min(left, out_.slot_bytes()));
    return true;
  }

  void grow(Guard& lock, std::size_t slot_bytes) {
    const bool first = !out_.staging;
    unlocked(lock, [&] {
      tell(IpcNote::ask_ticket, std::uint64_t{0});
      out_.staging.reset();
      out_.staging = Staging::create(gpu_, slots * slot_bytes);
      out_.slots_used = 0;
    });
    changed.wait(lock, [&] { return aborted || ticket_; });
    if (aborted) return;
    const Ticket ticket = *std::exchange(ticket_, {});
    unlocked(lock, [&] {
      Rendezvous::deliver(Rendezvous::visit(ticket, setup.socket_directory), ticket,
                          out_.staging->share());
      tell(IpcNote::staging, std::uint64_t{out_.staging->memory().size()});
      if (first) setup.host->connected();
    });
  }

  bool receive_step(Guard& lock) {
    if (news_.empty()) return false;
    const News news = news_.front();
    news_.pop_front();
    if (news.kind == IpcNote::filled && !in_.transfers.empty() && news.bytes != 0 &&
        news.bytes <= std::min(in_.slot_bytes(), in_.transfers.front().bytes())) {
      move(lock, Direction::incoming, news.bytes);
      return true;
    }
    return unlocked(lock, [&] {
      if (news.kind == IpcNote::ask_ticket) {
        in_.staging.reset();
        const Ticket& ticket = rendezvous_.emplace(setup.socket_directory).ticket();
        tell(IpcNote::ticket, ticket.name, ticket.secret, ticket.in_directory);
      } else if (news.kind == IpcNote::staging && rendezvous_) {
        in_.staging = Staging::import(gpu_, rendezvous_->collect().descriptor, news.bytes);
        in_.slots_used = 0;
        rendezvous_.reset();
      } else {
        throw_error(Errc::peer_lost, "it broke the protocol");
      }
    });
  }

  const Gpu& gpu_;
  Lane out_;
  std::optional<Ticket> ticket_;
  std::size_t full_slots_ = 0;
  Lane in_;
  std::deque<News> news_;
  std::optional<Rendezvous> rendezvous_;
};

}  // namespace

std::shared_ptr<Channel> make_cuda_ipc_channel(ChannelSetup setup, const Gpu& gpu) {
  return std::make_shared<CudaIpcChannel>(std::move(setup), gpu);
}

}  // namespace manyworld::detail
