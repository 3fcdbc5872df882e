// A channel around NCCL's that hands it many small pieces as one.
//
// NCCL pays for each piece, and a round takes few. So both sides cut a transfer into the same
// parts, and a part of many small pieces passes through a buffer on each side. The copies run on a
// worker of their own, since NCCL's thread must always be free to abort.
#include "channel/nccl/packing_channel.hpp"

#include <algorithm>
#include <bit>
#include <deque>
#include <vector>

#include "channel/gpu_pieces.hpp"
#include "channel/threaded_channel.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t max_small_piece_bytes = std::size_t{1} << 20U;
constexpr std::size_t least_packed_pieces = 16;
constexpr std::size_t max_packed_bytes = std::size_t{32} << 20U;
/// One is copied while the other travels.
constexpr std::size_t buffers_per_direction = 2;

struct PackBuffer {
  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(memory.get()); }

  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
};

/// One transfer of the inner channel.
struct TransferPart {
  Transfer transfer;
  /// 0 if its pieces travel where they lie.
  std::size_t packed_bytes = 0;
  bool last = false;
  PackBuffer buffer{};
};

void cut_into_parts(const Transfer& transfer, std::deque<TransferPart>& parts) {
  bool follows_unpacked = false;
  for (std::span<const Bytes> rest = transfer.pieces; !rest.empty();) {
    std::size_t count = 0;
    std::size_t bytes = 0;
    while (count < rest.size() && rest[count].size() <= max_small_piece_bytes &&
           bytes + rest[count].size() <= max_packed_bytes) {
      bytes += rest[count++].size();
    }
    const bool packed = count >= least_packed_pieces;
    if (packed || !follows_unpacked) parts.push_back({{transfer.id, {}}, packed ? bytes : 0});
    follows_unpacked = !packed;
    const std::span<const Bytes> taken = rest.first(std::max<std::size_t>(count, 1));
    std::vector<Bytes>& pieces = parts.back().transfer.pieces;
    pieces.insert(pieces.end(), taken.begin(), taken.end());
    rest = rest.subspan(taken.size());
  }
  parts.back().last = true;
}

/// One direction. A part passes through the three queues in order.
struct PartQueues {
  const Direction direction;
  std::deque<TransferPart> waiting{};
  std::deque<TransferPart> moving{};
  std::deque<TransferPart> moved{};
  std::vector<PackBuffer> idle_buffers = std::vector<PackBuffer>(buffers_per_direction);
  bool has_worker = false;
};

class PackingChannel final : public ThreadedChannel {
 public:
  PackingChannel(ChannelSetup channel_setup, const Gpu& gpu,
                 const std::function<std::shared_ptr<Channel>(ChannelSetup)>& open)
      : ThreadedChannel(std::move(channel_setup)), gpu_(gpu) {
    ChannelSetup inner_setup = setup;
    inner_setup.host = std::make_shared<InnerHost>(*this);
    const std::lock_guard lock(mutex);
    inner_ = open(std::move(inner_setup));
  }
  PackingChannel(const PackingChannel&) = delete;
  PackingChannel& operator=(const PackingChannel&) = delete;
  ~PackingChannel() override {
    abort();
    join_workers();
    // Its kernels may use the buffers, and its threads call this object.
    inner_.reset();
  }

  void start(Direction direction, Transfer transfer) override {
    const std::lock_guard lock(mutex);
    cut_into_parts(transfer, queues_of(direction).waiting);
    advance(queues_of(direction));
  }

  bool on_control(ByteReader& control) override { return inner_->on_control(control); }

 private:
  class InnerHost final : public ChannelHost {
   public:
    explicit InnerHost(PackingChannel& outer) : outer_(outer), session_(*outer.setup.host) {}

    void send_control(ConstBytes control) override { session_.send_control(control); }
    void connected() override { session_.connected(); }
    void postponed() override { session_.postponed(); }
    void progressed(Direction direction) override { session_.progressed(direction); }
    void failed(const std::exception& error) override { session_.failed(error); }
    void finished(Direction direction, std::uint64_t /*id*/) override {
      outer_.on_moved(direction);
    }
    void released() override {
      UniqueLock lock(outer_.mutex);
      outer_.stop_using_memory(lock);
    }

   private:
    PackingChannel& outer_;
    ChannelHost& session_;
  };

  PartQueues& queues_of(Direction direction) {
    return direction == Direction::outgoing ? out_ : in_;
  }

  void interrupt() override {
    if (!std::exchange(inner_aborted_, true) && !inner_->abort()) start_using_memory();
  }

  void on_moved(Direction direction) {
    UniqueLock lock(mutex);
    PartQueues& queues = queues_of(direction);
    queues.moved.push_back(std::move(queues.moving.front()));
    queues.moving.pop_front();
    // A part that was not packed costs no other thread.
    if (queues.moved.size() == 1 && queues.moved.front().packed_bytes == 0 && !queues.has_worker) {
      finish_part(lock, queues);
    }
    advance(queues);
  }

  /// Starts the parts that need no copy, and leaves the rest to a worker.
  void advance(PartQueues& queues) {
    if (failed() || queues.has_worker) return;
    while (!queues.waiting.empty() && queues.waiting.front().packed_bytes == 0) hand_over(queues);
    if (queues.moved.empty() && !can_start_part(queues)) return;
    queues.has_worker = true;
    spawn([this, &queues](UniqueLock& lock) {
      while (!failed() && (can_start_part(queues) || !queues.moved.empty())) {
        can_start_part(queues) ? start_part(lock, queues) : finish_part(lock, queues);
      }
      queues.has_worker = false;
    });
  }

  static bool can_start_part(const PartQueues& queues) {
    return !queues.waiting.empty() &&
           (queues.waiting.front().packed_bytes == 0 || !queues.idle_buffers.empty());
  }

  void start_part(UniqueLock& lock, PartQueues& queues) {
    TransferPart& part = queues.waiting.front();
    if (part.packed_bytes != 0) {
      part.buffer = std::move(queues.idle_buffers.back());
      queues.idle_buffers.pop_back();
      if (part.buffer.bytes < part.packed_bytes) {
        part.buffer.bytes = std::bit_ceil(part.packed_bytes);
        unlocked(lock, [&] { part.buffer.memory = gpu_.allocate(part.buffer.bytes); });
      }
      if (queues.direction == Direction::outgoing) copy_part(lock, part, pack_pieces);
    }
    if (!failed()) hand_over(queues);
  }

  void hand_over(PartQueues& queues) {
    TransferPart& part = queues.moving.emplace_back(std::move(queues.waiting.front()));
    queues.waiting.pop_front();
    inner_->start(queues.direction,
                  part.packed_bytes == 0
                      ? std::move(part.transfer)
                      : Transfer{part.transfer.id, {{part.buffer.data(), part.packed_bytes}}});
  }

  void finish_part(UniqueLock& lock, PartQueues& queues) {
    TransferPart part = std::move(queues.moved.front());
    queues.moved.pop_front();
    if (part.packed_bytes != 0) {
      if (queues.direction == Direction::incoming) copy_part(lock, part, unpack_pieces);
      queues.idle_buffers.push_back(std::move(part.buffer));
    }
    if (failed()) return;
    unlocked(lock, [&] {
      part.last ? setup.host->finished(queues.direction, part.transfer.id)
                : setup.host->progressed(queues.direction);
    });
  }

  void copy_part(UniqueLock& lock, const TransferPart& part, decltype(pack_pieces)& copy) {
    if (failed()) return;
    start_using_memory();
    unlocked(lock, [&] { copy(gpu_, part.transfer.pieces, part.buffer.data()); });
    stop_using_memory(lock);
  }

  const Gpu& gpu_;
  PartQueues out_{Direction::outgoing};
  PartQueues in_{Direction::incoming};
  std::shared_ptr<Channel> inner_;
  bool inner_aborted_ = false;
};

}  // namespace

std::shared_ptr<Channel> make_packing_channel(
    ChannelSetup setup, const Gpu& gpu,
    const std::function<std::shared_ptr<Channel>(ChannelSetup)>& open) {
  return std::make_shared<PackingChannel>(std::move(setup), gpu, open);
}

}  // namespace manyworld::detail
