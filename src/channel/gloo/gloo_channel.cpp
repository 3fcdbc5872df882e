// The channel over one Gloo pair.
//
// Four properties of Gloo shape it. A timeout closes every pair of a context, so each session has
// its own context. Its calls can block and raise SIGPIPE, so they run on the device's own thread,
// which also sees each chunk end, and so needs no worker to wait for that. It goes on writing to a
// buffer until that is destroyed, so only then does memory count as released. It trusts whoever
// connects to its port, so it is given a connection that has been checked.
#include "channel/gloo/gloo_channel.hpp"

#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <optional>
#include <system_error>
#include <utility>

#include "channel/gloo/adopted_pair.hpp"
#include "channel/threaded_channel.hpp"

namespace manyworld::detail {
namespace {

/// The device's thread moves all that is posted before it turns to another session, or to an abort.
constexpr std::size_t max_posted_bytes = 4 * gloo_chunk_bytes;
constexpr std::size_t max_posted_chunks = 64;

/// The transfers of one direction, cut into chunks. It belongs to the device's thread.
class ChunkQueue {
 public:
  /// `unfinished` is that direction's count in the PairProgress.
  ChunkQueue(Direction direction, std::size_t& unfinished)
      : direction_(direction), unfinished_(unfinished) {}

  void add(const Transfer& transfer) {
    for (Bytes rest : transfer.pieces) {
      while (!rest.empty()) {
        const std::size_t size = std::min(rest.size(), gloo_chunk_bytes);
        chunks_.push_back({.memory = rest.first(size)});
        rest = rest.subspan(size);
      }
    }
    chunks_.back().ends_transfer = transfer.id;
  }

  /// Each chunk that arrives tells the watchdog that the transfer is alive.
  void report_finished(ChannelHost& host) {
    for (; posted_ > unfinished_; --posted_) {
      const std::optional<std::uint64_t> ended = chunks_.front().ends_transfer;
      posted_bytes_ -= chunks_.front().memory.size();
      chunks_.pop_front();
      ended ? host.finished(direction_, *ended) : host.progressed(direction_);
    }
  }

  void post_more(gloo::transport::Context& context, int peer) {
    while (posted_ < std::min(chunks_.size(), max_posted_chunks) &&
           posted_bytes_ < max_posted_bytes) {
      Chunk& chunk = chunks_[posted_];
      chunk.buffer = context.createUnboundBuffer(chunk.memory.data(), chunk.memory.size());
      ++posted_;
      ++unfinished_;
      posted_bytes_ += chunk.memory.size();
      if (direction_ == Direction::outgoing) {
        chunk.buffer->send(peer, next_slot_++);
      } else {
        chunk.buffer->recv(peer, next_slot_++);
      }
    }
  }

  /// Lets go of all memory. Nothing else may be called after it.
  void abandon() noexcept { chunks_.clear(); }
  [[nodiscard]] bool empty() const noexcept { return chunks_.empty(); }

 private:
  struct Chunk {
    Bytes memory;
    std::optional<std::uint64_t> ends_transfer{};
    std::unique_ptr<gloo::transport::UnboundBuffer> buffer{};
  };

  const Direction direction_;
  std::size_t& unfinished_;
  /// The first `posted_` of them have buffers, and end in their order.
  std::deque<Chunk> chunks_;
  std::size_t posted_ = 0;
  std::size_t posted_bytes_ = 0;
  /// Both sides count chunks alike, and the count is the chunk's Gloo slot.
  std::uint64_t next_slot_ = 0;
};

class GlooChannel final : public ThreadedChannel, private gloo::transport::tcp::Handler {
 public:
  GlooChannel(ChannelSetup channel_setup, std::shared_ptr<GlooDevices> devices)
      : ThreadedChannel(std::move(channel_setup)), devices_(std::move(devices)) {
    progress_.on_change = [this] { ring_doorbell(); };
    const std::lock_guard lock(mutex);
    spawn([this](UniqueLock& worker_lock) { connect(worker_lock); });
  }
  GlooChannel(const GlooChannel&) = delete;
  GlooChannel& operator=(const GlooChannel&) = delete;

  ~GlooChannel() override {
    abort();
    join_workers();
    UniqueLock lock(mutex);
    changed.wait(lock, [&] { return !served_; });
  }

  void start(Direction direction, Transfer transfer) override {
    const std::lock_guard lock(mutex);
    started_.emplace_back(direction, std::move(transfer));
    if (served_) ring_doorbell();
  }

  bool on_control(ByteReader& control) override {
    const std::lock_guard lock(mutex);
    if (std::exchange(heard_peer_, true)) return false;
    if (setup.lower_rank) return true;
    invitation_ = Invitation::decode(control);
    changed.notify_all();
    return invitation_.has_value();
  }

 private:
  using Started = std::vector<std::pair<Direction, Transfer>>;

  [[nodiscard]] int peer() const { return setup.lower_rank ? 1 : 0; }
  void ring_doorbell() const { eventfd_write(doorbell_.get(), 1); }

  void interrupt() override {
    if (served_) ring_doorbell();
  }

  /// It blocks, and needs the mutex not to be held.
  OwnedSocket meet_peer() {
    const Aborted aborted = [this] {
      const std::lock_guard lock(mutex);
      return failed();
    };
    if (invitation_)
      return follow_invitation(*invitation_, gloo_dial_limit(setup.timeout), aborted);
    const auto invite = [this](int /*rank*/, const Invitation& invitation) {
      setup.host->send_control(invitation.encode().bytes());
    };
    return std::move(receive_guests({{peer(), setup.local_host}}, invite, aborted).at(peer()));
  }

  void connect(UniqueLock& lock) {
    if (!setup.lower_rank) {
      // Any control message makes the peer open its side.
      unlocked(lock, [&] { send_control(true); });
      if (!await(lock, [&] { return invitation_.has_value(); })) return;
    }
    unlocked(lock, [&] {
      doorbell_ = OwnedSocket(eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK));
      if (!doorbell_) {
        throw std::system_error(errno, std::generic_category(), "cannot make an eventfd");
      }
      device_ =
          std::static_pointer_cast<gloo::transport::tcp::Device>(devices_->at(setup.local_host));
      context_ = device_->createContext(1 - peer(), 2);
      adopt_connection(*device_, *context_, peer(), meet_peer(), &progress_);
      setup.host->connected();
      // The doorbell starts out rung, for whatever has been started or aborted so far.
      const std::lock_guard guard(mutex);
      device_->registerDescriptor(doorbell_.get(), EPOLLIN, this);
      served_ = true;
    });
  }

  /// On the device's thread, when the doorbell has rung.
  void handleEvents(int /*events*/) override {
    UniqueLock lock(mutex);
    eventfd_t rings = 0;
    eventfd_read(doorbell_.get(), &rings);
    if (!failed()) {
      if (!std::exchange(uses_memory_, true)) start_using_memory();
      const Started started = std::exchange(started_, {});
      unlocked(lock, [&] { move_chunks(started); });
    }
    const bool over = failed();
    if (over) {
      incoming_.abandon();
      outgoing_.abandon();
      device_->unregisterDescriptor(doorbell_.get(), this);
    }
    if (incoming_.empty() && outgoing_.empty() && std::exchange(uses_memory_, false)) {
      stop_using_memory(lock);
    }
    if (!over) return;
    served_ = false;
    changed.notify_all();
  }

  void move_chunks(const Started& started) {
    for (const auto& [direction, transfer] : started) {
      (direction == Direction::incoming ? incoming_ : outgoing_).add(transfer);
    }
    incoming_.report_finished(*setup.host);
    outgoing_.report_finished(*setup.host);
    if (incoming_.empty() && outgoing_.empty()) return;
    if (progress_.failure) std::rethrow_exception(progress_.failure);
    incoming_.post_more(*context_, peer());
    outgoing_.post_more(*context_, peer());
  }

  const std::shared_ptr<GlooDevices> devices_;
  bool heard_peer_ = false;
  /// Only the higher rank gets one.
  std::optional<Invitation> invitation_;
  /// The transfers that the device's thread has not seen yet.
  Started started_;
  /// The device's thread listens for the doorbell.
  bool served_ = false;
  bool uses_memory_ = false;

  // `connect` sets these up, and then they belong to the device's thread.
  OwnedSocket doorbell_;
  PairProgress progress_;
  std::shared_ptr<gloo::transport::tcp::Device> device_;
  std::shared_ptr<gloo::transport::Context> context_;
  ChunkQueue incoming_{Direction::incoming, progress_.unfinished_receives};
  ChunkQueue outgoing_{Direction::outgoing, progress_.unfinished_sends};
};

}  // namespace

std::shared_ptr<Channel> make_gloo_channel(ChannelSetup setup,
                                           std::shared_ptr<GlooDevices> devices) {
  return std::make_shared<GlooChannel>(std::move(setup), std::move(devices));
}

}  // namespace manyworld::detail
