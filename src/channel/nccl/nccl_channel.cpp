// The channel over one NCCL communicator of two ranks.
//
// NCCL runs a pair's transfers in one order, and a kernel that waits for its peer holds up the
// whole GPU. So transfers move in rounds that the two agree on over the link just before launching:
// the lower rank proposes one, and the higher one says go. An aborted sender can make its receiver
// succeed with stale bytes, so a round's receives count only once the sender has confirmed it.
//
// Each side holds its GPU's gate from before it promises a round until the kernel has left, and
// while NCCL connects. If the higher rank's gate refuses, it says later, and the lower lets go too.
//
// The owner thread makes every NCCL call, the abort included, and no CUDA call that another world's
// abort could hold up. The monitor thread makes those, and sees the kernels leave during the abort.
#include <deque>
#include <optional>
#include <thread>

#include "channel/gpu_channels.hpp"
#include "channel/nccl/gpu_turn.hpp"
#include "channel/nccl/nccl_library.hpp"
#include "channel/nccl/packing_channel.hpp"
#include "channel/threaded_channel.hpp"
#include "core/time.hpp"
#include "link/wire.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

/// Each round that ends tells the watchdog that the transfer is alive.
constexpr std::size_t max_round_bytes = std::size_t{64} << 20U;
constexpr std::size_t max_round_segments = 32;
constexpr std::size_t max_rounds_in_flight = 4;
constexpr std::size_t scratch_bytes = 256;
constexpr Duration retry_round_after = 1ms;
constexpr Duration retry_connect_after = 10ms;

enum class ChannelControl : std::uint8_t { ready, id, propose, go, later, confirm };

/// Both sides cut transfers alike. Those of the opening round have the id 0.
struct Segment {
  Bytes memory;
  std::uint64_t transfer = 0;
  bool last = false;
};

/// How many segments a round takes from each direction.
struct Plan {
  std::size_t sends = 0;
  std::size_t receives = 0;
};

struct Round {
  enum class Stage { launching, launched, recorded, left_stream, checked };

  std::vector<Segment> sends;
  std::vector<Segment> receives;
  /// It runs on scratch memory, and pays for NCCL's lazy connections.
  bool opening = false;
  GpuGate::Hold hold;
  Stage stage = Stage::launching;
};

std::vector<Bytes> memory_of(const std::vector<Segment>& segments) {
  std::vector<Bytes> memory;
  memory.reserve(segments.size());
  for (const Segment& segment : segments) memory.push_back(segment.memory);
  return memory;
}

std::size_t round_share(const std::deque<Segment>& queue) {
  std::size_t count = 0;
  for (std::size_t bytes = 0; count < std::min(queue.size(), max_round_segments); ++count) {
    bytes += queue[count].memory.size();
    if (bytes > max_round_bytes) break;
  }
  return count;
}

class NcclChannel final : public ThreadedChannel {
 public:
  NcclChannel(ChannelSetup channel_setup, const Gpu& gpu, int max_ctas)
      : ThreadedChannel(std::move(channel_setup)),
        gpu_(gpu),
        gate_(GpuGate::of(gpu.device())),
        max_ctas_(max_ctas),
        turn_(gpu) {
    const std::lock_guard lock(mutex);
    spawn_with<std::optional<NcclComm>>(std::bind_front(&NcclChannel::run_owner, this));
  }
  NcclChannel(const NcclChannel&) = delete;
  NcclChannel& operator=(const NcclChannel&) = delete;
  ~NcclChannel() override {
    abort();
    join_workers();
  }

  void start(Direction direction, Transfer transfer) override {
    const std::lock_guard lock(mutex);
    std::deque<Segment>& queue = direction == Direction::outgoing ? sends_ : receives_;
    for (Bytes piece : transfer.pieces) {
      while (!piece.empty()) {
        queue.push_back({piece.first(std::min(piece.size(), max_round_bytes)), transfer.id});
        piece = piece.subspan(queue.back().memory.size());
      }
    }
    queue.back().last = true;
    changed.notify_all();
  }

  bool on_control(ByteReader& control) override {
    const std::lock_guard lock(mutex);
    changed.notify_all();
    switch (control.get<ChannelControl>()) {
      case ChannelControl::ready:
        return !std::exchange(peer_ready_, true);
      case ChannelControl::id:
        return read_nccl_id(control.text(), id_);
      case ChannelControl::propose:
        if (setup.lower_rank || plan_) return false;
        plan_ = Plan{control.get<std::uint32_t>(), control.get<std::uint32_t>()};
        return true;
      case ChannelControl::go:
        return take_answer(ChannelControl::go);
      case ChannelControl::later:
        peer_paused_ = !setup.lower_rank;
        return peer_paused_ || take_answer(ChannelControl::later);
      case ChannelControl::confirm:
        return ++confirmed_ <= max_rounds_in_flight + 1;
    }
    return false;
  }

 private:
  using Stage = Round::Stage;

  bool take_answer(ChannelControl answer) {
    return setup.lower_rank && plan_ && !std::exchange(answer_, answer);
  }

  // The owner thread. It outlives the channel, until the stopped communicator has been freed.

  void run_owner(UniqueLock& lock, std::optional<NcclComm>& comm) {
    const bool prepared = unlocked(lock, [&] {
      scratch_ = gpu_.allocate(2 * scratch_bytes);
      stream_.emplace(gpu_);
      comm_ = &comm.emplace(gpu_);
      send_control(ChannelControl::ready);
    });
    if (prepared && connect(lock)) {
      while (!failed()) {
        if (!finish_round(lock) && !start_round(lock)) idle(lock);
      }
    }
    promise_.reset();
    if (comm) unlocked(lock, [&] { comm->stop(); });
    connecting_.reset();
    // An unfinished launch may have put a kernel in the stream. After the abort it adds no more, so
    // the stream can be monitored.
    if (!rounds_.empty() && rounds_.back().stage == Stage::launching)
      start_monitoring(rounds_.back());
  }

  bool connect(UniqueLock& lock) {
    if (!(setup.lower_rank ? propose_to_connect(lock) : agree_to_connect(lock))) return false;
    ncclUniqueId id = id_.value_or(ncclUniqueId{});
    const bool started = unlocked(lock, [&] {
      if (setup.lower_rank) {
        id = NcclComm::make_id();
        send_control(ChannelControl::id, std::string_view(id.internal, sizeof id.internal));
      }
      comm_->start(id, setup.lower_rank ? 0 : 1, 2, false, max_ctas_);
    });
    if (!started || !wait_for_call(lock)) return false;
    const Bytes scratch(static_cast<std::byte*>(scratch_.get()), 2 * scratch_bytes);
    sends_.push_front({scratch.first(scratch_bytes)});
    receives_.push_front({scratch.last(scratch_bytes)});
    return true;
  }

  bool propose_to_connect(UniqueLock& lock) {
    while (await(lock, [&] { return peer_ready_; })) {
      connecting_ = gate_.try_connect();
      if (connecting_) {
        propose(lock, {});
        if (!await(lock, [&] { return answer_.has_value(); })) break;
        plan_.reset();
        if (std::exchange(answer_, {}) == ChannelControl::go) return true;
        connecting_.reset();
      } else {
        unlocked(lock, [&] { send_control(ChannelControl::later); });
      }
      unlocked(lock, [&] { setup.host->postponed(); });
      changed.wait_for(lock, retry_connect_after, [&] { return failed(); });
    }
    return false;
  }

  bool agree_to_connect(UniqueLock& lock) {
    while (await(lock, [&] { return plan_ || peer_paused_; })) {
      peer_paused_ = false;
      if (std::exchange(plan_, {})) {
        connecting_ = gate_.try_connect();
        if (answer(lock, connecting_)) return await(lock, [&] { return id_.has_value(); });
      }
      unlocked(lock, [&] { setup.host->postponed(); });
    }
    return false;
  }

  void propose(UniqueLock& lock, Plan plan) {
    plan_ = plan;
    unlocked(lock, [&] {
      send_control(ChannelControl::propose, static_cast<std::uint32_t>(plan.receives),
                   static_cast<std::uint32_t>(plan.sends));
    });
  }

  /// Says go, and returns true, if the gate has given the hold.
  bool answer(UniqueLock& lock, const GpuGate::Hold& hold) {
    unlocked(lock, [&] { send_control(hold ? ChannelControl::go : ChannelControl::later); });
    return hold != nullptr;
  }

  bool wait_for_call(UniqueLock& lock) {
    return poll_until(lock, [&] { return comm_->call_finished(); });
  }

  void idle(UniqueLock& lock) {
    const bool held_back = plan_ || (setup.lower_rank && (!sends_.empty() || !receives_.empty()));
    if (rounds_.empty() && !held_back) return changed.wait(lock);
    if (changed.wait_for(lock, 1ms) == std::cv_status::timeout && !rounds_.empty() && !failed()) {
      unlocked(lock, [&] { comm_->call_finished(); });
    }
  }

  bool start_round(UniqueLock& lock) {
    if (answer_) {
      const Plan plan = std::exchange(plan_, {}).value_or(Plan{});
      if (std::exchange(answer_, {}) == ChannelControl::go) {
        launch(lock, plan);
      } else {
        promise_.reset();
        propose_at_ = Clock::now() + retry_round_after;
      }
      return true;
    }
    if (rounds_.size() >= (connected_ ? max_rounds_in_flight : 1)) return false;
    return setup.lower_rank ? propose_round(lock) : answer_round(lock);
  }

  bool propose_round(UniqueLock& lock) {
    const Plan plan = connected_ ? Plan{round_share(sends_), round_share(receives_)} : Plan{1, 1};
    if (plan_ || plan.sends + plan.receives == 0) return false;
    if (Clock::now() < propose_at_ || !turn_.may_launch()) return false;
    promise_ = gate_.try_launch();
    if (!promise_) return false;
    propose(lock, plan);
    return true;
  }

  bool answer_round(UniqueLock& lock) {
    if (!plan_ || plan_->sends > sends_.size() || plan_->receives > receives_.size()) return false;
    if (!turn_.may_launch()) return false;
    const Plan plan = *std::exchange(plan_, {});
    promise_ = gate_.try_launch();
    if (answer(lock, promise_)) launch(lock, plan);
    return true;
  }

  void launch(UniqueLock& lock, Plan plan) {
    if (failed()) return;
    const auto take = [](std::deque<Segment>& queue, std::size_t count) {
      const auto end = queue.begin() + static_cast<std::ptrdiff_t>(count);
      std::vector<Segment> taken(queue.begin(), end);
      queue.erase(queue.begin(), end);
      return taken;
    };
    Round& round =
        rounds_.emplace_back(Round{take(sends_, plan.sends), take(receives_, plan.receives),
                                   !connected_, std::move(promise_)});
    if (!round.opening) start_using_memory();
    turn_.kernel_entered();
    const bool called = unlocked(lock, [&] {
      comm_->exchange(memory_of(round.sends), memory_of(round.receives), setup.lower_rank ? 1 : 0,
                      stream_->get());
    });
    if (!called || !wait_for_call(lock)) return;
    start_monitoring(round);
    await(lock, [&] { return round.stage >= Stage::recorded; });
  }

  bool finish_round(UniqueLock& lock) {
    // Confirm our sends before waiting for the peer's confirmation, or the two would wait for each
    // other.
    const auto fired = std::ranges::find(rounds_, Stage::left_stream, &Round::stage);
    if (fired != rounds_.end()) {
      Round& round = *fired;
      round.stage = Stage::checked;
      unlocked(lock, [&] {
        comm_->call_finished();
        if (!round.sends.empty()) send_control(ChannelControl::confirm);
        report(Direction::outgoing, round.sends);
      });
      return true;
    }
    if (rounds_.empty() || rounds_.front().stage != Stage::checked) return false;
    if (!rounds_.front().receives.empty()) {
      if (confirmed_ == 0) return false;
      --confirmed_;
    }
    const Round round = std::move(rounds_.front());
    rounds_.pop_front();
    connected_ = true;
    connecting_.reset();
    unlocked(lock, [&] {
      if (round.opening) setup.host->connected();
      report(Direction::incoming, round.receives);
    });
    return true;
  }

  void report(Direction direction, const std::vector<Segment>& segments) const {
    for (const Segment& segment : segments) {
      if (segment.last) setup.host->finished(direction, segment.transfer);
    }
    if (!segments.empty() && !segments.back().last) setup.host->progressed(direction);
  }

  void start_monitoring(Round& round) {
    round.stage = Stage::launched;
    launched_.push_back({&round, nullptr});
    changed.notify_all();
    if (!std::exchange(monitoring_, true)) spawn([this](UniqueLock& lock) { monitor(lock); });
  }

  // The monitor thread.

  void monitor(UniqueLock& lock) {
    TimePoint busy_at = Clock::now();
    while (!launched_.empty()) {
      if (record_launch(lock) || retire_oldest(lock)) {
        busy_at = Clock::now();
      } else if (const Duration quiet = Clock::now() - busy_at; quiet < 100us) {
        unlocked(lock, std::this_thread::yield);
      } else {
        changed.wait_for(lock, std::clamp<Duration>(quiet / 16, 20us, 1ms));
      }
    }
    monitoring_ = false;
  }

  bool record_launch(UniqueLock& lock) {
    LaunchedRound& newest = launched_.back();
    if (newest.round->stage != Stage::launched) return false;
    if (!unlocked(lock,
                  [&] { newest.event = std::make_unique<CudaEvent>(gpu_, stream_->get()); })) {
      // With no event, only the stream itself can say when the kernel has left.
      unlocked(lock, [&] {
        const CurrentGpu current(gpu_);
        stream_->run([] {});
      });
    }
    newest.round->stage = Stage::recorded;
    changed.notify_all();
    return true;
  }

  bool retire_oldest(UniqueLock& lock) {
    LaunchedRound& oldest = launched_.front();
    // An event that reports an error belongs to a context that runs nothing any more.
    bool left = true;
    unlocked(lock, [&] {
      left = !oldest.event || oldest.event->fired();
      if (left) oldest.event.reset();
    });
    if (!left) return false;
    const bool opening = oldest.round->opening;
    oldest.round->stage = Stage::left_stream;
    oldest.round->hold.reset();
    launched_.pop_front();
    turn_.kernel_left();
    changed.notify_all();
    if (!opening) stop_using_memory(lock);
    return true;
  }

  struct LaunchedRound {
    Round* round;
    std::unique_ptr<CudaEvent> event;
  };

  const Gpu& gpu_;
  GpuGate& gate_;
  const int max_ctas_;
  std::shared_ptr<void> scratch_;
  std::optional<OwnStream> stream_;
  /// It belongs to the owner thread.
  NcclComm* comm_ = nullptr;
  GpuTurn turn_;

  bool peer_ready_ = false;
  bool peer_paused_ = false;
  GpuGate::Hold connecting_;
  std::optional<ncclUniqueId> id_;
  bool connected_ = false;
  std::deque<Segment> sends_;
  std::deque<Segment> receives_;
  /// The round that has been proposed, from this side's point of view.
  std::optional<Plan> plan_;
  std::optional<ChannelControl> answer_;
  /// The hold for that round, until it is launched.
  GpuGate::Hold promise_;
  TimePoint propose_at_{};
  std::size_t confirmed_ = 0;

  std::deque<Round> rounds_;
  std::deque<LaunchedRound> launched_;
  bool monitoring_ = false;
};

}  // namespace

std::shared_ptr<Channel> make_nccl_channel(ChannelSetup setup, const Gpu& gpu, int max_ctas) {
  return make_packing_channel(std::move(setup), gpu, [&](ChannelSetup inner) {
    return std::make_shared<NcclChannel>(std::move(inner), gpu, max_ctas);
  });
}

}  // namespace manyworld::detail
