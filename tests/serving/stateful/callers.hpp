// Callers: threads that hold conversations and read streams, and check all that they get.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <thread>

#include "serving/stateful/common.hpp"

namespace manyworld::stateful {

/// A job is one conversation or one stream. They start only as far as they are released, so that
/// the run can spread its faults over them.
class Callers {
 public:
  using Tally = std::map<std::string, std::int64_t>;

  Callers(const Options& options, std::vector<std::shared_ptr<Pool>> pools);
  Callers(const Callers&) = delete;
  Callers& operator=(const Callers&) = delete;
  /// Closes the pools, which ends the jobs that are under way.
  ~Callers();

  /// These count from the first job. The waits throw what a job has found wrong.
  void release(int jobs);
  void await_started(int jobs);
  void await_ended(int jobs);

  /// As in a load balancer: new work goes to any of the pools that does not refuse it.
  void set_pools(std::vector<std::shared_ptr<Pool>> pools);
  [[nodiscard]] Tally tally();

 private:
  using Random = std::mt19937_64;

  /// A step, and what the conversation is after it.
  struct Step {
    Work<Message> work{};
    std::uint64_t tokens = 0;
    std::uint64_t hash = 0;
    /// The error that its caller has asked for.
    std::optional<Errc> may_fail{};
  };

  void work();
  void await(const int& count, int least);
  void count(const std::string& what);
  /// Calls `start` on one pool after the other until it returns true.
  void balance(Random& random, const std::function<bool(Pool&)>& start);
  void converse(Random& random);
  static Step submit(Conversation& chat, const Step& previous, bool fickle, Random& random);
  void read_stream(Random& random);

  const Options& options_;
  std::mutex pools_mutex_;
  std::vector<std::shared_ptr<Pool>> pools_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int released_ = 0;
  int started_ = 0;
  int ended_ = 0;
  bool stopping_ = false;
  std::string first_fault_;
  Tally tally_;
  std::vector<std::jthread> threads_;
};

}  // namespace manyworld::stateful
