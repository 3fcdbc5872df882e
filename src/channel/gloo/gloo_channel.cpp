// The channel over one Gloo pair.
//
// Gloo's habits shape it. A timeout closes every pair of a context, so each session has its own
// context and Gloo's waits get no real deadline. Its calls block and raise SIGPIPE, so they run on
// workers. It goes on writing to a buffer after an aborted wait, so memory counts as released only
// once the buffer is destroyed. Pair::close() can abort the peer's process, so it is never called.
#include "channel/gloo/gloo_channel.hpp"

#include <gloo/transport/context.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <optional>
#include <utility>

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;
using Buffer = gloo::transport::UnboundBuffer;

constexpr std::chrono::milliseconds no_deadline = 24h * 365;
/// Each chunk that arrives tells the watchdog that the transfer is alive.
constexpr std::size_t chunk_bytes = std::size_t{4} << 20U;
constexpr std::size_t chunks_in_flight = 4;

/// The state that the channel's handle and its workers share.
class Pairing : public std::enable_shared_from_this<Pairing> {
 public:
  Pairing(ChannelSetup setup, std::shared_ptr<GlooDevices> devices)
      : setup_(std::move(setup)), devices_(std::move(devices)) {}

  void connect() {
    const std::lock_guard lock(mutex_);
    spawn([](Pairing& self) { self.shake_hands(); });
  }

  void start(Direction direction, Transfer transfer) {
    const std::lock_guard lock(mutex_);
    lane(direction).transfers.push_back(std::move(transfer));
    staff(direction);
  }

  void on_note(std::string_view note) {
    const std::lock_guard lock(mutex_);
    peer_address_.emplace(note.begin(), note.end());
    changed_.notify_all();
  }

  bool abort() {
    const std::lock_guard lock(mutex_);
    aborted_ = true;
    changed_.notify_all();
    if (Buffer* buffer = lane(Direction::outgoing).awaited) buffer->abortWaitSend();
    if (Buffer* buffer = lane(Direction::incoming).awaited) buffer->abortWaitRecv();
    owes_release_ = lanes_[0].staffed || lanes_[1].staffed;
    return !owes_release_;
  }

  /// Waits for the workers, of which one that is connecting has to time out, and closes the pair.
  void tear_down() {
    abort();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return workers_ == 0; });
    const auto context = std::move(context_);
    lock.unlock();
  }

 private:
  struct Lane {
    std::deque<Transfer> transfers;
    bool staffed = false;
    Buffer* awaited = nullptr;
    /// Both sides count chunks alike, and the count is the chunk's Gloo slot.
    std::uint64_t chunks = 0;
  };

  Lane& lane(Direction direction) { return lanes_[direction == Direction::outgoing ? 0 : 1]; }
  [[nodiscard]] int peer() const { return setup_.lower_rank ? 1 : 0; }

  template <class F>
  void spawn(F job) {
    ++workers_;
    setup_.run_on_worker([self = shared_from_this(), job] {
      job(*self);
      const std::lock_guard lock(self->mutex_);
      if (--self->workers_ == 0) self->changed_.notify_all();
    });
  }

  template <class F>
  bool reporting_failure(F step) {
    try {
      return step();
    } catch (const std::exception& error) {
      setup_.host->failed(std::string("Gloo failed: ") + error.what());
      return false;
    }
  }

  void shake_hands() {
    reporting_failure([&] {
      const auto context = devices_->at(setup_.local_host)->createContext(1 - peer(), 2);
      context->setTimeout(std::chrono::ceil<std::chrono::milliseconds>(
          std::min<Duration>(setup_.timeout, no_deadline)));
      gloo::transport::Pair& pair = *context->createPair(peer());
      const std::vector<char> address = pair.address().bytes();
      setup_.host->send_note({address.data(), address.size()});

      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return aborted_ || peer_address_; });
      if (aborted_) return false;
      const std::vector<char> peer_address = *peer_address_;
      lock.unlock();
      pair.connect(peer_address);
      lock.lock();
      context_ = context;
      staff(Direction::outgoing);
      staff(Direction::incoming);
      return true;
    });
  }

  void staff(Direction direction) {
    Lane& own = lane(direction);
    if (own.staffed || own.transfers.empty() || !context_ || aborted_) return;
    own.staffed = true;
    spawn([direction](Pairing& self) { self.serve(direction); });
  }

  void serve(Direction direction) {
    Lane& own = lane(direction);
    std::unique_lock lock(mutex_);
    while (!aborted_ && !own.transfers.empty()) {
      const Transfer transfer = std::move(own.transfers.front());
      own.transfers.pop_front();
      lock.unlock();
      const bool moved = reporting_failure([&] { return move(direction, transfer); });
      if (moved) setup_.host->finished(direction, transfer.id);
      lock.lock();
      aborted_ = aborted_ || !moved;
    }
    own.staffed = false;
    if (lanes_[0].staffed || lanes_[1].staffed || !std::exchange(owes_release_, false)) return;
    lock.unlock();
    setup_.host->released();
  }

  /// False if it was aborted. Either way its buffers are destroyed when it returns.
  bool move(Direction direction, const Transfer& transfer) {
    std::deque<std::unique_ptr<Buffer>> posted;
    const auto finish_oldest = [&] {
      if (!await(direction, *posted.front())) return false;
      posted.pop_front();
      if (!posted.empty()) setup_.host->progressed(direction);
      return true;
    };
    for (std::span<std::byte> piece : transfer.pieces) {
      while (!piece.empty()) {
        if (posted.size() == chunks_in_flight && !finish_oldest()) return false;
        const std::size_t size = std::min(piece.size(), chunk_bytes);
        Buffer& buffer = *posted.emplace_back(context_->createUnboundBuffer(piece.data(), size));
        if (direction == Direction::outgoing) {
          buffer.send(peer(), lane(direction).chunks++);
        } else {
          buffer.recv(peer(), lane(direction).chunks++);
        }
        piece = piece.subspan(size);
      }
    }
    while (!posted.empty()) {
      if (!finish_oldest()) return false;
    }
    return true;
  }

  bool await(Direction direction, Buffer& buffer) {
    const auto show = [&](Buffer* awaited) {
      const std::lock_guard lock(mutex_);
      lane(direction).awaited = aborted_ ? nullptr : awaited;
      return !aborted_;
    };
    if (!show(&buffer)) return false;
    try {
      const bool done = direction == Direction::outgoing ? buffer.waitSend(no_deadline)
                                                         : buffer.waitRecv(no_deadline);
      show(nullptr);
      return done;
    } catch (...) {
      show(nullptr);
      throw;
    }
  }

  const ChannelSetup setup_;
  const std::shared_ptr<GlooDevices> devices_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::vector<char>> peer_address_;
  std::shared_ptr<gloo::transport::Context> context_;
  std::array<Lane, 2> lanes_;
  int workers_ = 0;
  bool aborted_ = false;
  bool owes_release_ = false;
};

class GlooChannel final : public Channel {
 public:
  explicit GlooChannel(std::shared_ptr<Pairing> pairing) : pairing_(std::move(pairing)) {
    pairing_->connect();
  }
  GlooChannel(const GlooChannel&) = delete;
  GlooChannel& operator=(const GlooChannel&) = delete;
  ~GlooChannel() override { pairing_->tear_down(); }

  void start(Direction direction, Transfer transfer) override {
    pairing_->start(direction, std::move(transfer));
  }
  void on_note(std::string_view note) override { pairing_->on_note(note); }
  bool abort() override { return pairing_->abort(); }

 private:
  std::shared_ptr<Pairing> pairing_;
};

}  // namespace

std::shared_ptr<Channel> make_gloo_channel(ChannelSetup setup,
                                           std::shared_ptr<GlooDevices> devices) {
  return std::make_shared<GlooChannel>(
      std::make_shared<Pairing>(std::move(setup), std::move(devices)));
}

}  // namespace manyworld::detail
