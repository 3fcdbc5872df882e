// Communicator: one rank of an NCCL communicator, and the calls on it that finish later.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "collective.hpp"

namespace gpu_double {

/// What the calls of one group have asked of one communicator.
struct Batch {
  std::vector<Transfer> transfers;
  std::vector<Collective> collectives;
  /// The kernel runs in the first, and holds up all of them.
  std::vector<std::shared_ptr<Stream>> streams;
};

/// Every call needs the driver's lock.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(Context& context, int size, int rank, bool blocking, int max_ctas);

  /// These return ncclInProgress, unless the communicator is blocking.
  ncclResult_t init(Lock& lock, const ncclUniqueId& id, const std::string& key);
  ncclResult_t launch(Lock& lock, Batch batch);

  /// The result of the last call. An error stays for good.
  ncclResult_t poll();
  /// Whether the owner has yet to see the end of the last call.
  [[nodiscard]] bool in_progress() const { return in_progress_; }

  /// The two halves of an abort. The first frees the kernels, and ends the call in progress.
  void stop(Lock& lock);
  void finish_abort(Lock& lock);
  void destroy(Lock& lock);

  [[nodiscard]] Context& context() const { return context_; }
  [[nodiscard]] int size() const { return fabric_->size(); }
  [[nodiscard]] int rank() const { return fabric_->rank(); }
  [[nodiscard]] std::thread::id owner() const { return owner_; }

 private:
  ncclResult_t start(Lock& lock, std::function<ncclResult_t()> job);
  // These run on the job's thread, without the lock.
  ncclResult_t meet(const ncclUniqueId& id, const std::string& key);
  ncclResult_t connect(const Batch& batch);
  ncclResult_t connect_all(const Collective& first);
  ncclResult_t begin_connecting();
  void enqueue(const Batch& batch);

  struct Connections {
    unsigned directions = 0;
    std::size_t rounds = 0;
  };

  Context& context_;
  /// Kernels share it.
  std::shared_ptr<Fabric> fabric_;
  bool blocking_;
  int max_ctas_;
  std::thread::id owner_ = std::this_thread::get_id();
  ncclResult_t state_ = ncclSuccess;
  bool in_progress_ = false;
  std::vector<std::shared_ptr<Stream>> streams_in_call_;
  std::map<int, Connections> connections_;
  /// The algorithms whose connections exist.
  std::set<int> algorithms_;
  std::chrono::steady_clock::time_point stopped_at_;
  StreamPoint last_kernel_;
  std::size_t used_bytes_ = 0;
};

int nccl_version();
/// Keeps `text` for ncclGetLastError, which as in NCCL is one text for the whole process.
ncclResult_t fail(ncclResult_t code, const std::string& text);
std::string last_error();

}  // namespace gpu_double
