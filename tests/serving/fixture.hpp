// A pool and its replicas in one process, with each replica on a thread.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>

#include "manyworld/serving.hpp"
#include "support/fixture.hpp"

namespace manyworld::test {

inline Message echo(Message message) { return message; }
inline Message text(std::string metadata) { return {.metadata = std::move(metadata)}; }

class Serving : public ::testing::Test {
 protected:
  using OwnHandler = std::function<Message(Replica&, Request)>;

  /// Calls one of the replica's `run` functions.
  using Run = std::function<Result<void>(Replica&)>;

  struct Runner {
    Runner(ReplicaOptions options, const Run& run)
        : replica(std::move(options)),
          ending(std::async(std::launch::async, [this, run] { return run(replica); })) {}
    ~Runner() { replica.close(); }

    Result<void> result() {
      if (ending.wait_for(patience) != std::future_status::ready) give_up("the replica runs on");
      return ending.get();
    }

    Replica replica;
    std::future<Result<void>> ending;
  };

  void TearDown() override { latch.open(); }

  Pool& lead(PoolOptions options = {}) {
    options.address = port.address();
    options.world.timeout = long_timeout;
    options.manager.log_level = LogLevel::warning;
    options.manager.log = [log = log_](LogLevel level, std::string_view line) {
      const std::lock_guard lock(log->mutex);
      log->text.append(level == LogLevel::error ? "error: " : "warning: ").append(line) += '\n';
    };
    return pool.emplace(std::move(options));
  }

  Runner& start(const Run& run, ReplicaOptions options = {}) {
    options.address = port.address();
    options.world.timeout = long_timeout;
    options.manager.log_level = LogLevel::off;
    return runners.emplace_back(std::move(options), run);
  }

  Runner& add_with(const OwnHandler& handler, ReplicaOptions options = {},
                   const HandlerOptions& how = {}) {
    return start(
        [handler, how](Replica& self) {
          return self.run([&](Request in) { return handler(self, std::move(in)); }, how);
        },
        std::move(options));
  }

  Runner& add(const Handler& handler, ReplicaOptions options = {}, const HandlerOptions& how = {}) {
    return add_with([handler](Replica&, Request input) { return handler(std::move(input)); },
                    std::move(options), how);
  }

  /// Counts its runs, and holds each at the latch.
  Handler gated() {
    return [this](Message message) {
      ++runs;
      latch.pass();
      return message;
    };
  }

  void await_replicas(std::size_t count) {
    until([&] { return pool->status().replicas.size() == count; });
  }

  /// Waits until each replica of stage 0 is linked to this many.
  void await_links(std::size_t replicas, std::size_t links) {
    await_replicas(replicas);
    until([&] {
      return std::ranges::all_of(pool->status().replicas, [&](const ReplicaStatus& each) {
        return each.stage != 0 || each.links == links;
      });
    });
  }

  void await_log(std::string_view part) {
    until([&] {
      const std::lock_guard lock(log_->mutex);
      return log_->text.find(part) != std::string::npos;
    });
  }

  Port port;
  Latch latch;
  std::atomic<int> runs{0};
  std::optional<Pool> pool;
  std::list<Runner> runners;

 private:
  struct Log {
    std::mutex mutex;
    std::string text;
  };
  std::shared_ptr<Log> log_ = std::make_shared<Log>();
};

}  // namespace manyworld::test
