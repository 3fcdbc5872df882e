// Implements Communicator.
#include "communicator.hpp"

#include <chrono>
#include <cstdlib>
#include <utility>

namespace gpu_double {
namespace {

/// The GPU memory that a rank was measured to take.
constexpr std::size_t communicator_bytes = std::size_t{18} << 20U;

constexpr unsigned sends = 1;
constexpr unsigned receives = 2;

unsigned mirrored(unsigned directions) {
  return ((directions & sends) != 0 ? receives : 0) | ((directions & receives) != 0 ? sends : 0);
}

std::size_t host_hash() {
  const char* text = std::getenv("NCCL_HOSTID");
  return std::hash<std::string>{}(text != nullptr ? text : "");
}

/// NCCL's threads allocate and free in the global capture mode, whatever their caller's is.
ncclResult_t call_cuda_on_own_thread() {
  CUresult result = CUDA_SUCCESS;
  std::thread([&] {
    const Lock lock = lock_driver();
    result = check_unsafe_call();
  }).join();
  if (result == CUDA_SUCCESS) return ncclSuccess;
  return fail(ncclUnhandledCudaError, "Cuda failure 'not permitted when stream is capturing'");
}

std::int64_t bytes_of(const Batch& batch) {
  std::size_t bytes = 0;
  for (const Transfer& transfer : batch.transfers) bytes += transfer.size;
  for (const Collective& collective : batch.collectives) bytes += collective.size;
  return static_cast<std::int64_t>(bytes);
}

struct LastError {
  std::mutex mutex;
  std::string text;
};

}  // namespace

int nccl_version() {
  const auto version = static_cast<int>(setting(Setting::nccl_version));
  return version != 0 ? version : NCCL_VERSION_CODE;
}

ncclResult_t fail(ncclResult_t code, const std::string& text) {
  const std::lock_guard lock(immortal<LastError>().mutex);
  immortal<LastError>().text = text;
  return code;
}

std::string last_error() {
  const std::lock_guard lock(immortal<LastError>().mutex);
  return immortal<LastError>().text;
}

Communicator::Communicator(Context& context, int size, int rank, bool blocking, int max_ctas)
    : context_(context),
      fabric_(std::make_shared<Fabric>(size, rank)),
      blocking_(blocking),
      max_ctas_(max_ctas) {
  count(Gauge::communicators, 1);
  if (size > 1 && max_ctas > 0) count(Gauge::nccl_max_ctas, max_ctas);
}

ncclResult_t Communicator::start(Lock& lock, std::function<ncclResult_t()> job) {
  state_ = ncclInProgress;
  in_progress_ = true;
  std::thread([self = shared_from_this(), job = std::move(job)] {
    delay(Setting::latency_us);
    const ncclResult_t result = job();
    const Lock job_lock = lock_driver();
    self->state_ = result;
    notify();
  }).detach();
  if (!blocking_) return ncclInProgress;
  wait(lock, [this] { return state_ != ncclInProgress; });
  return poll();
}

ncclResult_t Communicator::poll() {
  if (state_ != ncclInProgress) {
    in_progress_ = false;
    for (const auto& stream : streams_in_call_) --stream->nccl_calls_in_progress;
    streams_in_call_.clear();
  }
  return state_;
}

ncclResult_t Communicator::init(Lock& lock, const ncclUniqueId& id, const std::string& key) {
  return start(lock, [this, id, key] { return meet(id, key); });
}

ncclResult_t Communicator::meet(const ncclUniqueId& id, const std::string& key) {
  if (!fabric_->attach(id)) return fail(ncclSystemError, "the root could not be reached");
  if (!key.empty() && setting(Setting::nccl_tls) == 0) {
    return fail(ncclInvalidUsage, "NCCL was built without TLS support");
  }
  if (size() > 1 && setting(Setting::nccl_unreachable) != 0) {
    return fail(ncclSystemError, "socketStartConnect: No route to host");
  }
  if (size() > 1) spend(Setting::init_budget, 1, &fabric_->aborted());
  if (fabric_->aborted()) return ncclInternalError;
  if (const ncclResult_t error = call_cuda_on_own_thread()) return error;
  {
    // Not even an abort ends this wait, which is inside the driver.
    Lock lock = lock_driver();
    wait_for(lock, context_.nccl_kernels);
    if (context_.free_bytes() < communicator_bytes) {
      return fail(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
    }
    used_bytes_ = communicator_bytes;
    context_.used_bytes += used_bytes_;
  }
  RankInfo& mine = fabric_->rank_info(rank());
  if (mine.present) violation("two ranks of one communicator have the same number");
  mine.version = nccl_version();
  mine.max_ctas = max_ctas_;
  // Before 2.30, NCCL knows a GPU by its bus id, which the MIG slices of one card share.
  const bool by_bus_id = mine.version < NCCL_VERSION(2, 30, 3);
  mine.physical_device =
      context_.physical / (by_bus_id ? static_cast<int>(setting(Setting::slices_per_card)) : 1);
  mine.host = host_hash();
  mine.key_hash = std::hash<std::string>{}(key);
  mine.present = true;
  for (int peer = 0; peer < size(); ++peer) fabric_->wake(peer);
  for (int peer = 0; peer < size(); ++peer) {
    const RankInfo& theirs = fabric_->rank_info(peer);
    if (!fabric_->await([&] { return theirs.present.load(); })) return ncclInternalError;
    if (theirs.version != mine.version) {
      return fail(ncclInvalidUsage, "Mismatched NCCL version detected");
    }
    if (peer != rank() && theirs.host == mine.host &&
        theirs.physical_device == mine.physical_device) {
      return fail(ncclInvalidUsage, "Duplicate GPU detected");
    }
    if (theirs.key_hash != mine.key_hash) violation("the ranks differ in their encryption key");
    if (theirs.max_ctas != mine.max_ctas) violation("the ranks differ in maxCTAs");
  }
  return ncclSuccess;
}

ncclResult_t Communicator::launch(Lock& lock, Batch batch) {
  streams_in_call_ = batch.streams;
  for (const auto& stream : streams_in_call_) ++stream->nccl_calls_in_progress;
  return start(lock, [this, batch = std::move(batch)] {
    if (!self_transfers_match(rank(), batch.transfers)) {
      return fail(ncclInvalidUsage, "a send to self and its receive do not match");
    }
    ncclResult_t result =
        batch.collectives.empty() ? ncclSuccess : connect_all(batch.collectives.front());
    if (result == ncclSuccess) result = connect(batch);
    if (result == ncclSuccess) enqueue(batch);
    return result;
  });
}

// The first transfer in a direction connects it. The two sides swap one message for all directions
// that are new in their groups, so these have to mirror each other.
ncclResult_t Communicator::connect(const Batch& batch) {
  std::map<int, unsigned> wanted_directions;
  for (const Transfer& transfer : batch.transfers) {
    const unsigned direction = transfer.sending ? sends : receives;
    if (transfer.peer != rank() && (connections_[transfer.peer].directions & direction) == 0) {
      wanted_directions[transfer.peer] |= direction;
    }
  }
  if (wanted_directions.empty()) return ncclSuccess;
  if (const ncclResult_t error = begin_connecting()) return error;
  for (const auto& [peer, wanted] : wanted_directions) {
    fabric_->pipe(rank(), peer).wanted_directions[connections_[peer].rounds] = wanted;
    fabric_->wake(peer);
  }
  for (const auto& [peer, wanted] : wanted_directions) {
    Connections& connections = connections_[peer];
    const auto& theirs = fabric_->pipe(peer, rank()).wanted_directions[connections.rounds++];
    // If the two sides ask for directions that do not match, this hangs. NCCL hangs or does worse.
    const unsigned fitting = mirrored(wanted);
    if (!fabric_->await([&] { return theirs == fitting; })) return ncclInternalError;
    connections.directions |= wanted;
  }
  return ncclSuccess;
}

ncclResult_t Communicator::begin_connecting() {
  spend(Setting::connect_budget, 1, &fabric_->aborted());
  if (fabric_->aborted()) return ncclInternalError;
  if (setting(Setting::nccl_connect_fails) != 0) {
    return fail(ncclSystemError, "Call to ibv_modify_qp failed");
  }
  return call_cuda_on_own_thread();
}

// The size chooses the algorithm, and each connects at its first use. The first needs every rank.
ncclResult_t Communicator::connect_all(const Collective& first) {
  constexpr std::size_t most_for_tree = std::size_t{64} << 10U;
  if (!algorithms_.insert(first.size <= most_for_tree ? 0 : 1).second) return ncclSuccess;
  if (const ncclResult_t error = begin_connecting()) return error;
  RankInfo& mine = fabric_->rank_info(rank());
  mine.in_ring = true;
  for (int peer = 0; peer < size(); ++peer) fabric_->wake(peer);
  for (int peer = 0; peer < size(); ++peer) {
    const RankInfo& theirs = fabric_->rank_info(peer);
    if (!fabric_->await([&] { return theirs.in_ring.load(); })) return ncclInternalError;
  }
  return ncclSuccess;
}

void Communicator::enqueue(const Batch& batch) {
  spend(Setting::launch_budget, bytes_of(batch), &fabric_->aborted());
  Lock lock = lock_driver();
  context_.wait_for_frees(lock);
  // The kernels of one communicator run in one order, whatever their streams.
  StreamPoints after{last_kernel_};
  for (const auto& stream : batch.streams) after.push_back(stream->tail());
  count(Gauge::nccl_kernels, 1);
  last_kernel_ = batch.streams.front()->enqueue(
      [fabric = fabric_, transfers = batch.transfers, collectives = batch.collectives] {
        for (const Collective& collective : collectives) run_collective(*fabric, collective);
        count(Gauge::nccl_collectives, static_cast<std::int64_t>(collectives.size()));
        run_kernel(*fabric, transfers);
        count(Gauge::nccl_kernels, -1);
      },
      std::move(after));
  for (std::size_t i = 1; i < batch.streams.size(); ++i) {
    batch.streams[i]->enqueue({}, {last_kernel_});
  }
  std::erase_if(context_.nccl_kernels, [](const StreamPoint& point) { return point.reached(); });
  context_.nccl_kernels.push_back(last_kernel_);
}

void Communicator::stop(Lock& lock) {
  stopped_at_ = std::chrono::steady_clock::now();
  fabric_->abort();
  notify();
  wait(lock, [this] { return state_ != ncclInProgress; });
  poll();
}

// NCCL's proxy thread looks for an abort between two polls. If it has not seen it yet, it sleeps
// through one more poll before it frees, by when the GPU may have new kernels.
void Communicator::finish_abort(Lock& lock) {
  constexpr std::chrono::milliseconds proxy_poll{500};
  if (std::chrono::steady_clock::now() - stopped_at_ < proxy_poll) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(setting(Setting::abort_ms)));
    lock.lock();
  }
  destroy(lock);
}

// Freeing the communicator's memory waits for all work on the device, as any cuMemFree does.
void Communicator::destroy(Lock& lock) {
  lock.unlock();
  call_cuda_on_own_thread();
  lock.lock();
  context_.free_synchronously(lock);
  context_.used_bytes -= std::exchange(used_bytes_, 0);
  count(Gauge::communicators, -1);
}

}  // namespace gpu_double
