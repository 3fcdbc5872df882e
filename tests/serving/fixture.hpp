// A pool and its replicas in one process, with each replica on a thread.
#pragma once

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
  using OwnHandler = std::function<Message(Replica&, Message)>;

  struct Runner {
    Runner(ReplicaOptions options, const OwnHandler& handler, const HandlerOptions& how)
        : replica(std::move(options)), ending(std::async(std::launch::async, [this, handler, how] {
            return replica.run([&](Message in) { return handler(replica, std::move(in)); }, how);
          })) {}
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

  Runner& add_with(const OwnHandler& handler, ReplicaOptions options = {},
                   const HandlerOptions& how = {}) {
    options.address = port.address();
    options.world.timeout = long_timeout;
    options.manager.log_level = LogLevel::off;
    return runners.emplace_back(std::move(options), handler, how);
  }

  Runner& add(const Handler& handler, ReplicaOptions options = {}, const HandlerOptions& how = {}) {
    return add_with([handler](Replica&, Message input) { return handler(std::move(input)); },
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
