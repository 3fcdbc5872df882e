// GpuJobQueue: runs jobs on one worker, each once a point in a GPU's stream has been reached.
//
// It polls the events, since a thread that waited for one would hold up the jobs of other streams.
#pragma once

#include <functional>
#include <list>
#include <memory>

#include "core/lock.hpp"
#include "core/operation.hpp"
#include "gpu/gpu.hpp"

namespace manyworld::detail {

/// Every call is thread-safe, and none blocks.
class GpuJobQueue : public std::enable_shared_from_this<GpuJobQueue> {
 public:
  struct GpuJob {
    /// Null if the job need not wait. Those run in the order in which they were posted.
    std::shared_ptr<const GpuEvent> event;
    /// May be null. If there is an event: once this has ended, the job is dropped without running.
    Ref<Operation> operation;
    /// Runs with no lock held. `failure` is null, or says that the event has failed or that no
    /// thread could be started. In that case this must not block.
    std::function<void(const Error* failure)> run;
  };

  void post(GpuJob job) MW_EXCLUDES(mutex_);

 private:
  using Jobs = std::list<GpuJob>;

  void ask_for_worker();
  void work() MW_EXCLUDES(mutex_);
  /// Runs those of `waiting` that it finds ready, and removes them. False if there was none.
  static bool run_ready(Jobs& waiting, Jobs::iterator& resume_at);
  void fail_all() MW_EXCLUDES(mutex_);

  Mutex mutex_;
  /// Those that the worker has not seen yet.
  Jobs posted_ MW_GUARDED_BY(mutex_);
  bool has_worker_ MW_GUARDED_BY(mutex_) = false;
};

}  // namespace manyworld::detail
