// The channel over one Gloo pair.
//
// Four properties of Gloo shape it. A timeout closes every pair of a context, so each session has
// its own context and Gloo's waits get no real deadline. Its calls block and raise SIGPIPE, so they
// run on workers. It goes on writing to a buffer after an aborted wait, so memory counts as
// released only once the buffer is destroyed. It trusts whoever connects to its port, so it is
// given a connection that has been checked.
#include "channel/gloo/gloo_channel.hpp"

#include <gloo/transport/context.h>

#include <algorithm>
#include <array>

#include <deque>
#include <optional>
#include <utility>

#include "channel/gloo/adopted_pair.hpp"
#include "channel/threaded_channel.hpp"

namespace manyworld::detail {
namespace {

using Buffer = gloo::transport::UnboundBuffer;

/// Each chunk that arrives tells the watchdog that the transfer is alive.
constexpr std::size_t chunks_in_flight = 4;

class GlooChannel final : public ThreadedChannel {
 public:
  GlooChannel(ChannelSetup channel_setup, std::shared_ptr<GlooDevices> devices)
      : ThreadedChannel(std::move(channel_setup)), devices_(std::move(devices)) {
    const std::lock_guard lock(mutex);
    spawn([this](UniqueLock& worker_lock) { connect(worker_lock); });
  }
  GlooChannel(const GlooChannel&) = delete;
  GlooChannel& operator=(const GlooChannel&) = delete;

  ~GlooChannel() override {
    abort();
    join_workers();
  }

  void start(Direction direction, Transfer transfer) override {
    const std::lock_guard lock(mutex);
    queue(direction).transfers.push_back(std::move(transfer));
    ensure_worker(direction);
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
  struct GlooQueue {
    std::deque<Transfer> transfers;
    bool has_worker = false;
    Buffer* awaited = nullptr;
    /// Both sides count chunks alike, and the count is the chunk's Gloo slot.
    std::uint64_t chunks = 0;
  };

  GlooQueue& queue(Direction direction) {
    return queues_[direction == Direction::outgoing ? 0 : 1];
  }
  [[nodiscard]] int peer() const { return setup.lower_rank ? 1 : 0; }

  void interrupt() override {
    if (Buffer* buffer = queue(Direction::outgoing).awaited) buffer->abortWaitSend();
    if (Buffer* buffer = queue(Direction::incoming).awaited) buffer->abortWaitRecv();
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
    connected_ = unlocked(lock, [&] {
      const auto device = devices_->at(setup.local_host);
      context_ = device->createContext(1 - peer(), 2);
      adopt_connection(*device, *context_, peer(), meet_peer());
      setup.host->connected();
    });
    ensure_worker(Direction::outgoing);
    ensure_worker(Direction::incoming);
  }

  void ensure_worker(Direction direction) {
    GlooQueue& own = queue(direction);
    if (own.has_worker || own.transfers.empty() || !connected_ || failed()) return;
    own.has_worker = true;
    start_using_memory();
    spawn([this, direction](UniqueLock& lock) { serve(lock, direction); });
  }

  void serve(UniqueLock& lock, Direction direction) {
    GlooQueue& own = queue(direction);
    while (!failed() && !own.transfers.empty()) {
      const Transfer transfer = std::move(own.transfers.front());
      own.transfers.pop_front();
      unlocked(lock, [&] {
        if (move(direction, transfer)) setup.host->finished(direction, transfer.id);
      });
    }
    own.has_worker = false;
    stop_using_memory(lock);
  }

  /// False if it was aborted. Either way its buffers are destroyed when it returns.
  bool move(Direction direction, const Transfer& transfer) {
    std::deque<std::unique_ptr<Buffer>> posted;
    const auto finish_oldest = [&] {
      if (!wait_for_chunk(direction, *posted.front())) return false;
      posted.pop_front();
      if (!posted.empty()) setup.host->progressed(direction);
      return true;
    };
    for (std::span<std::byte> piece : transfer.pieces) {
      while (!piece.empty()) {
        if (posted.size() == chunks_in_flight && !finish_oldest()) return false;
        const std::size_t size = std::min(piece.size(), gloo_chunk_bytes);
        Buffer& buffer = *posted.emplace_back(context_->createUnboundBuffer(piece.data(), size));
        if (direction == Direction::outgoing) {
          buffer.send(peer(), queue(direction).chunks++);
        } else {
          buffer.recv(peer(), queue(direction).chunks++);
        }
        piece = piece.subspan(size);
      }
    }
    while (!posted.empty()) {
      if (!finish_oldest()) return false;
    }
    return true;
  }

  bool wait_for_chunk(Direction direction, Buffer& buffer) {
    const auto show = [&](Buffer* awaited) {
      const std::lock_guard lock(mutex);
      queue(direction).awaited = failed() ? nullptr : awaited;
      return !failed();
    };
    if (!show(&buffer)) return false;
    try {
      const bool done = direction == Direction::outgoing ? buffer.waitSend(gloo_no_deadline)
                                                         : buffer.waitRecv(gloo_no_deadline);
      show(nullptr);
      return done;
    } catch (...) {
      show(nullptr);
      throw;
    }
  }

  const std::shared_ptr<GlooDevices> devices_;
  bool heard_peer_ = false;
  /// Only the higher rank gets one.
  std::optional<Invitation> invitation_;
  std::shared_ptr<gloo::transport::Context> context_;
  bool connected_ = false;
  std::array<GlooQueue, 2> queues_;
};

}  // namespace

std::shared_ptr<Channel> make_gloo_channel(ChannelSetup setup,
                                           std::shared_ptr<GlooDevices> devices) {
  return std::make_shared<GlooChannel>(std::move(setup), std::move(devices));
}

}  // namespace manyworld::detail
