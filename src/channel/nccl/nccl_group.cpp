// The group over one NCCL communicator of all ranks.
//
// As in the channel, the owner thread makes every NCCL call, the abort included, and no CUDA call
// that another world's abort could hold up. The thread in `run` makes those, and so sees the kernel
// leave its stream long before the abort returns.
#include <set>
#include <thread>

#include "channel/gpu_channels.hpp"
#include "channel/nccl/gpu_turn.hpp"
#include "channel/nccl/nccl_calls.hpp"
#include "channel/threaded.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

/// An init of many GPUs takes longer than a world's timeout. A lost rank ends it sooner.
constexpr Duration least_connect_limit = 30s;
/// How long a launch gets to finish after an abort. If it does, `run` can wait for its kernel and
/// release the memory long before NCCL's abort returns.
constexpr Duration launch_grace = 5ms;

enum class GroupControl : std::uint8_t { ready, id };

class NcclGroup final : public Group, private Threaded {
 public:
  NcclGroup(GroupSetup group_setup, const Gpu& gpu, int max_ctas)
      : Threaded(group_setup.run_on_worker),
        setup_(std::move(group_setup)),
        gpu_(gpu),
        max_ctas_(max_ctas),
        turn_(gpu) {}
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;
  ~NcclGroup() override {
    abort();
    join_workers();
  }

  void abort() override {
    const std::lock_guard lock(mutex);
    fail();
  }

  void run(const GroupCall& call) override {
    UniqueLock lock(mutex);
    check();
    if (stage_ == Stage::unconnected) connect(lock);
    while (!turn_.may_launch() && !failed()) changed.wait_for(lock, 200us);
    call_ = &call;
    enter(Stage::posted);
    poll(lock, [&] { return stage_ == Stage::launched || (failed() && stage_ == Stage::posted); });
    if (stage_ == Stage::launched) {
      unlocked(lock, [&] { wait_for_kernel(); });
      turn_.kernel_left();
      enter(Stage::left_stream);
      poll(lock, [&] { return stage_ == Stage::idle || failed(); });
    }
    call_ = nullptr;
    // An aborted kernel leaves its stream with success.
    check();
  }

  bool on_control(int rank, ByteReader& control) override {
    const std::lock_guard lock(mutex);
    changed.notify_all();
    switch (control.get<GroupControl>()) {
      case GroupControl::ready:
        return control.ok() && setup_.rank == 0 && setup_.is_peer(rank) &&
               ready_.insert(rank).second;
      case GroupControl::id:
        return rank == 0 && setup_.is_peer(rank) && read_nccl_id(control.text(), id_);
    }
    return false;
  }

 private:
  /// `run` moves on from `idle` and `launched`, and the owner from the others.
  enum class Stage { unconnected, idle, posted, launching, launched, left_stream };

  void enter(Stage stage) {
    stage_ = stage;
    changed.notify_all();
  }

  // The thread in `run`.

  template <class Condition>
  void poll(UniqueLock& lock, Condition condition) {
    for (const TimePoint start = Clock::now(); !condition();) pause(lock, start, 1s);
  }

  void connect(UniqueLock& lock) {
    spawn([this](UniqueLock& owner_lock) { run_owner(owner_lock); });
    if (!await(lock, [&] { return stream_ready_; })) check();
    if (setup_.rank != 0) {
      unlocked(lock, [&] { setup_.send_control(0, control_message(GroupControl::ready).bytes()); });
    } else {
      if (!await(lock, [&] { return std::ssize(ready_) == setup_.size - 1; })) check();
      share_id(lock);
    }
    if (!await(lock, [&] { return stage_ == Stage::idle; })) check();
  }

  void share_id(UniqueLock& lock) {
    ncclUniqueId id{};
    unlocked(lock, [&] {
      id = NcclComm::make_id();
      for (int rank = 1; rank < setup_.size; ++rank) {
        setup_.send_control(rank, control_message(GroupControl::id,
                                                  std::string_view(id.internal, sizeof id.internal))
                                      .bytes());
      }
    });
    id_ = id;
    changed.notify_all();
  }

  /// Whether it returns or throws, the stream runs nothing any more.
  void wait_for_kernel() const {
    const CurrentGpu current(gpu_);
    // The stream's own wait, which may spin, is left for when there is no event.
    stream_->run([&] {
      const CudaEvent event(gpu_, stream_->get());
      for (const TimePoint start = Clock::now(); !event.fired(); std::this_thread::yield()) {
        if (Clock::now() - start >= spin_time) return event.wait();
      }
    });
  }

  // The owner thread.

  void run_owner(UniqueLock& lock) {
    std::optional<CurrentGpu> current;
    stream_ready_ = unlocked(lock, [&] {
      stream_.emplace(gpu_);
      current.emplace(gpu_);
      comm_.emplace();
    });
    changed.notify_all();
    const bool connected = init(lock);
    if (connected) enter(Stage::idle);
    while (connected && !failed()) {
      if (stage_ == Stage::posted) {
        serve(lock);
      } else {
        changed.wait(lock);
      }
    }
    // NCCL's abort waits for all of the GPU's kernels, and blocks other worlds' launches meanwhile.
    // If this communicator has no kernel to stop, wait for the GPU first, so that the abort is
    // short.
    if (connected && turn_.idle()) unlocked(lock, [&] { gpu_.synchronize(); });
    unlocked(lock, [&] { comm_.reset(); });
    // An unfinished launch may have put a kernel in the stream. After the abort it adds no more, so
    // `run` can wait for the stream.
    if (stage_ == Stage::launching) enter(Stage::launched);
  }

  bool init(UniqueLock& lock) {
    if (!await(lock, [&] { return id_.has_value(); })) return false;
    const ncclUniqueId id = *id_;
    const Duration limit = std::max(setup_.timeout, least_connect_limit);
    return unlocked(lock, [&] { comm_->start(id, setup_.rank, setup_.size, false, max_ctas_); }) &&
           wait_for_call(lock, 0ms, later(Clock::now(), limit));
  }

  void serve(UniqueLock& lock) {
    stage_ = Stage::launching;
    turn_.kernel_entered();
    if (!unlocked(lock, [&] { launch_on_nccl(*comm_, *call_, setup_.rank, stream_->get()); }) ||
        !wait_for_call(lock, launch_grace, never)) {
      return;
    }
    enter(Stage::launched);
    // The last poll starts after the kernel has left, so it sees any error that ended the kernel.
    for (const TimePoint start = Clock::now(); !failed();) {
      const bool left = stage_ == Stage::left_stream;
      if (!unlocked(lock, [&] { comm_->call_finished(); })) return;
      if (left) return enter(Stage::idle);
      if (stage_ == Stage::launched && !failed()) pause(lock, start, 1ms);
    }
  }

  /// Waits for the last NCCL call. After a failure it goes on for `grace` at most.
  bool wait_for_call(UniqueLock& lock, Duration grace, TimePoint deadline) {
    return poll_until(lock, grace, [&] {
      const bool finished = comm_->call_finished();
      if (finished || Clock::now() < deadline) return finished;
      throw_error(Errc::timeout, "NCCL did not connect the ranks; NCCL_DEBUG=WARN shows why");
    });
  }

  const GroupSetup setup_;
  const Gpu& gpu_;
  const int max_ctas_;
  std::optional<OwnStream> stream_;
  std::optional<NcclComm> comm_;
  GpuTurn turn_;

  bool stream_ready_ = false;
  std::set<int> ready_;
  std::optional<ncclUniqueId> id_;
  Stage stage_ = Stage::unconnected;
  const GroupCall* call_ = nullptr;
};

}  // namespace

std::shared_ptr<Group> make_nccl_group(GroupSetup setup, const Gpu& gpu, int max_ctas) {
  return std::make_shared<NcclGroup>(std::move(setup), gpu, max_ctas);
}

}  // namespace manyworld::detail
