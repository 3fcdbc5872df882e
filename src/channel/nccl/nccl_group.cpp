// The group over one NCCL communicator of all ranks.
//
// Before the init and before each launch, every rank asks its GPU's gate and tells the others the
// answer. Unless all got through, all let go and try again.
//
// As in the channel, the owner thread makes every NCCL call, the abort included, and no CUDA call
// that another world's abort could hold up. The thread in `run` makes those.
#include <set>
#include <thread>

#include "channel/gpu_channels.hpp"
#include "channel/nccl/ballot.hpp"
#include "channel/nccl/gpu_turn.hpp"
#include "channel/nccl/nccl_calls.hpp"
#include "channel/threaded.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

/// An init of many GPUs takes longer than a world's timeout. A lost rank ends it sooner.
constexpr Duration least_connect_limit = 30s;
constexpr Duration vote_again_after = 1ms;
constexpr Duration vote_again_after_pause = 10ms;
constexpr std::size_t max_known_calls = 4096;
constexpr std::size_t trial_bytes = 256;
constexpr std::size_t max_reason_bytes = 1024;

/// A rank ends its trial with either `connected` or `gave_up`, unless another has given up.
enum class GroupControl : std::uint8_t { vote, id, connected, gave_up };

class NcclGroup final : public Group, private Threaded {
 public:
  NcclGroup(GroupSetup group_setup, const Gpu& gpu, int max_ctas)
      : Threaded(group_setup.run_on_worker),
        setup_(std::move(group_setup)),
        gpu_(gpu),
        gate_(GpuGate::of(gpu.device())),
        max_ctas_(max_ctas),
        turn_(gpu),
        ballot_(setup_.size) {}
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
    paused_time_ = {};
    if (!connected_) connect(lock);
    launch(lock, call);
  }

  bool on_control(int rank, ByteReader& control) override {
    const std::lock_guard lock(mutex);
    changed.notify_all();
    if (!setup_.is_peer(rank)) return false;
    switch (control.get<GroupControl>()) {
      case GroupControl::vote:
        return ballot_.add(rank, {control.get<bool>(), control.get<bool>(), control.get<bool>()});
      case GroupControl::id:
        return rank == 0 && read_nccl_id(control.text(), id_);
      case GroupControl::connected:
        return setup_.on_trial && connected_ranks_.insert(rank).second;
      case GroupControl::gave_up:
        if (!setup_.on_trial || connected_ranks_.contains(rank)) return false;
        peer_gave_up_ = true;
        fail(std::make_exception_ptr(
            std::runtime_error(cat("for rank ", rank, ", ", printable(control.text())))));
        return true;
    }
    return false;
  }

  Duration take_paused_time() override {
    const std::lock_guard lock(mutex);
    return std::exchange(paused_time_, {});
  }

  bool failed_its_trial() override {
    const std::lock_guard lock(mutex);
    return setup_.on_trial && !connected_ && failed();
  }

 private:
  /// `run` moves on from `idle` and `launched`, and the owner from the others.
  enum class Stage { unconnected, idle, posted, launching, launched, left_stream };

  struct Holds {
    GpuGate::Hold launch;
    GpuGate::Hold connect;
  };

  void enter(Stage stage) {
    stage_ = stage;
    changed.notify_all();
  }

  // The thread in `run`. These throw if the group has failed.

  template <class Condition>
  void poll(UniqueLock& lock, Condition condition) {
    for (const TimePoint start = Clock::now(); !condition();) pause(lock, start, 1s);
  }

  template <class... Fields>
  void tell_all(UniqueLock& lock, const Fields&... fields) {
    unlocked(lock, [&] {
      const ByteWriter message = control_message(fields...);
      for (int rank = 0; rank < setup_.size; ++rank) {
        if (rank != setup_.rank) setup_.send_control(rank, message.bytes());
      }
    });
  }

  /// Votes until all ranks are ready. `ask_gate` fills `holds`, and returns this rank's vote.
  template <class F>
  Vote agree(UniqueLock& lock, Holds& holds, F ask_gate) {
    for (;;) {
      const TimePoint start = Clock::now();
      const Vote own = ask_gate();
      ballot_.add(setup_.rank, own);
      tell_all(lock, GroupControl::vote, own.ready, own.ready_end_to_end, own.paused);
      std::optional<Vote> result;
      poll(lock, [&] { return failed() || (result = ballot_.take_result()).has_value(); });
      check();
      const Vote all = result.value_or(Vote{});
      if (all.ready || all.ready_end_to_end) return all;
      holds = {};
      changed.wait_for(lock, all.paused ? vote_again_after_pause : vote_again_after,
                       [&] { return failed(); });
      if (all.paused) paused_time_ += Clock::now() - start;
    }
  }

  void connect(UniqueLock& lock) {
    try {
      init(lock);
      if (setup_.on_trial) try_a_collective(lock);
    } catch (const std::exception& error) {
      fail(std::current_exception());
      if (setup_.on_trial && !peer_gave_up_) {
        tell_all(lock, GroupControl::gave_up,
                 std::string_view(error.what()).substr(0, max_reason_bytes));
      }
      throw;
    }
    connecting_.reset();
    connect_deadline_ = never;
    if (setup_.on_trial) {
      tell_all(lock, GroupControl::connected);
      if (!await(lock, [&] { return std::ssize(connected_ranks_) == setup_.size - 1; })) check();
    }
    connected_ = true;
  }

  void init(UniqueLock& lock) {
    spawn_with<std::optional<NcclComm>>(std::bind_front(&NcclGroup::run_owner, this));
    if (!await(lock, [&] { return stream_ready_; })) check();
    Holds holds;
    agree(lock, holds, [&] {
      holds.connect = gate_.try_connect();
      return Vote{.ready = holds.connect != nullptr, .paused = !holds.connect};
    });
    connecting_ = std::move(holds.connect);
    connect_deadline_ = later(Clock::now(), std::max(setup_.timeout, least_connect_limit));
    if (setup_.rank == 0) {
      ncclUniqueId id{};
      if (!unlocked(lock, [&] { id = NcclComm::make_id(); })) check();
      tell_all(lock, GroupControl::id, std::string_view(id.internal, sizeof id.internal));
      id_ = id;
    }
    changed.notify_all();
    if (!await(lock, [&] { return stage_ == Stage::idle; })) check();
  }

  /// NCCL makes the connections that carry data only at their first use.
  void try_a_collective(UniqueLock& lock) {
    std::shared_ptr<void> scratch;
    if (!unlocked(lock, [&] { scratch = gpu_.allocate(trial_bytes); })) check();
    const Bytes memory(static_cast<std::byte*>(scratch.get()), trial_bytes);
    launch(lock, {.kind = CollectiveKind::all_reduce,
                  .dtype = uint8,
                  .inputs = {memory},
                  .outputs = {memory}});
  }

  void launch(UniqueLock& lock, const GroupCall& call) {
    while (!turn_.may_launch() && !failed()) changed.wait_for(lock, 200us);
    Holds holds;
    end_to_end_ = agree(lock, holds, [&] { return ask_gate_for(call, holds); }).ready_end_to_end;
    if (known_calls_.size() == max_known_calls) known_calls_.clear();
    if (!known_calls_.insert(nccl_key_of(call, end_to_end_)).second) holds.connect.reset();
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

  /// While the GPU is paused, only a call that has run before may run.
  Vote ask_gate_for(const GroupCall& call, Holds& holds) {
    holds = {gate_.try_launch(), gate_.try_connect()};
    const bool paused = !holds.connect && !connecting_;
    const auto may_run = [&](bool end_to_end) {
      return holds.launch && (!paused || known_calls_.contains(nccl_key_of(call, end_to_end)));
    };
    return {may_run(false), lies_end_to_end(call) && may_run(true), paused};
  }

  /// Whether it returns or throws, the stream runs nothing any more.
  void wait_for_kernel() const {
    const CurrentGpu current(gpu_);
    stream_->wait();
  }

  // The owner thread. It outlives the group, until the stopped communicator has been freed.

  void run_owner(UniqueLock& lock, std::optional<NcclComm>& comm) {
    stream_ready_ = unlocked(lock, [&] {
      stream_.emplace(gpu_);
      comm_ = &comm.emplace(gpu_);
    });
    changed.notify_all();
    if (start_communicator(lock)) enter(Stage::idle);
    while (await(lock, [&] { return stage_ == Stage::posted; })) serve(lock);
    if (comm) unlocked(lock, [&] { comm->stop(); });
    connecting_.reset();
    // An unfinished launch may have put a kernel in the stream. After the abort it adds no more, so
    // `run` can wait for the stream.
    if (stage_ == Stage::launching) enter(Stage::launched);
  }

  bool start_communicator(UniqueLock& lock) {
    if (!await(lock, [&] { return connecting_ && id_; })) return false;
    const ncclUniqueId id = id_.value_or(ncclUniqueId{});
    return unlocked(lock, [&] { comm_->start(id, setup_.rank, setup_.size, false, max_ctas_); }) &&
           wait_for_call(lock);
  }

  void serve(UniqueLock& lock) {
    stage_ = Stage::launching;
    turn_.kernel_entered();
    const auto call_nccl = [&] {
      launch_on_nccl(*comm_, *call_, setup_.rank, end_to_end_, stream_->get());
    };
    if (!unlocked(lock, call_nccl) || !wait_for_call(lock)) return;
    enter(Stage::launched);
    const TimePoint deadline = connect_deadline_;
    // The last poll starts after the kernel has left, so it sees any error that ended the kernel.
    for (const TimePoint start = Clock::now(); !failed();) {
      const bool left = stage_ == Stage::left_stream;
      if (!unlocked(lock, [&] { call_finished(deadline); })) return;
      if (left) return enter(Stage::idle);
      if (stage_ == Stage::launched && !failed()) pause(lock, start, 1ms);
    }
  }

  bool wait_for_call(UniqueLock& lock) {
    return poll_until(lock, [&, deadline = connect_deadline_] { return call_finished(deadline); });
  }

  bool call_finished(TimePoint deadline) {
    if (Clock::now() >= deadline) {
      throw_error(Errc::timeout, "NCCL did not connect the ranks; NCCL_DEBUG=WARN shows why");
    }
    return comm_->call_finished();
  }

  const GroupSetup setup_;
  const Gpu& gpu_;
  GpuGate& gate_;
  const int max_ctas_;
  std::optional<OwnStream> stream_;
  /// It belongs to the owner thread.
  NcclComm* comm_ = nullptr;
  GpuTurn turn_;
  Ballot ballot_;
  Duration paused_time_{};

  bool stream_ready_ = false;
  std::optional<ncclUniqueId> id_;
  GpuGate::Hold connecting_;
  TimePoint connect_deadline_ = never;
  std::set<int> connected_ranks_;
  bool peer_gave_up_ = false;
  bool connected_ = false;

  Stage stage_ = Stage::unconnected;
  const GroupCall* call_ = nullptr;
  bool end_to_end_ = false;
  std::set<NcclCallKey> known_calls_;
};

}  // namespace

std::shared_ptr<Group> make_nccl_group(GroupSetup setup, const Gpu& gpu, int max_ctas) {
  return std::make_shared<NcclGroup>(std::move(setup), gpu, max_ctas);
}

}  // namespace manyworld::detail
