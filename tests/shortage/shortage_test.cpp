// Fails each allocation and each thread start in turn. Every operation must end, what succeeds must
// be right, and a second world of the same managers must not notice.
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <tuple>

#include "shortage/injection.hpp"
#include "shortage/scenarios.hpp"

namespace manyworld::test {

std::ostream& operator<<(std::ostream& out, const ScenarioCase& scenario) {
  return out << scenario.name;
}

namespace {

class WithABystander : public WorldTest {
 protected:
  void join_bystander(Backend backend) {
    std::tie(host_, member_) = form_pair(options_for(backend, "bystander"));
    EXPECT_EQ(status_of(host_, 1).route, backend == Backend::tcp ? Route::tcp : Route::shm);
    waiting_ = host_.recv(1, {.tag = 1});
  }

  WorldOptions options_for(Backend backend, std::string name) {
    WorldOptions made = options(2, std::move(name));
    made.backend = backend;
    made.inline_limit = default_inline_limit;
    return made;
  }

  /// It needs no memory for a tensor and no thread, and so has no excuse for failing.
  bool bystander_works() {
    Work<Message> receive = host_.recv_into(buffer_, 1);
    Work<void> send = member_.send(payload_, 0);
    return send.wait_for(patience) && receive.wait_for(patience) && send.wait() && receive.wait();
  }

  void TearDown() override {
    finish(member_.send(numbered(7), 0, {.tag = 1}));
    EXPECT_EQ(number_in(waiting_), 7);
    EXPECT_EQ(status_of(host_, 1).counters.sessions, 1U);
  }

  WorldManager& host_manager() { return owner(host_).manager(); }
  WorldManager& member_manager() { return owner(member_).manager(); }

 private:
  World host_;
  World member_;
  Work<Message> waiting_;
  const Tensor payload_ = numbered(1);
  const Tensor buffer_ = blank(small);
};

class Shortage : public WithABystander,
                 public ::testing::WithParamInterface<std::tuple<ScenarioCase, Backend>> {
 protected:
  struct Totals {
    std::int64_t runs = 0;
    std::int64_t runs_with_errors = 0;
  };

  /// Runs the scenario once for each of its requests, with `count` failures from that one on.
  Totals sweep(Resource resource, std::int64_t count) {
    const auto& [scenario, backend] = GetParam();
    join_bystander(backend);
    const Stage stage{host_manager(), member_manager(), options_for(backend, "victim")};
    Totals totals;
    // The number of requests varies a little with the threads' timing.
    for (std::int64_t skip = 0, misses = 0; misses < 3 && !HasFailure(); skip += step_after(skip)) {
      SCOPED_TRACE("failing from request " + std::to_string(skip));
      const std::size_t errors = run(*scenario.make(stage), resource, skip, count);
      if (!Injection::struck()) {
        EXPECT_EQ(errors, 0U);
        ++misses;
        continue;
      }
      ++totals.runs;
      totals.runs_with_errors += errors != 0 ? 1 : 0;
    }
    std::cout << totals.runs << " runs met a failure, and in " << totals.runs_with_errors
              << " an operation failed\n";
    return totals;
  }

 private:
  /// Under a sanitizer, a long scenario is sampled unless MANYWORLD_TEST_FULL is set.
  static std::int64_t step_after(std::int64_t request) {
    return sanitized && request >= 20 && std::getenv("MANYWORLD_TEST_FULL") == nullptr ? 7 : 1;
  }

  std::size_t run(Scenario& scenario, Resource resource, std::int64_t skip, std::int64_t count) {
    // Closing a manager ends the idle workers, so that the scenario has to start its own.
    if (resource == Resource::threads) WorldManager().close().value();
    Operations operations;
    bool undisturbed = true;
    {
      const Injection injection(resource, skip, count);
      scenario.start(operations);
      // While the heap is full for everybody, a send may be refused in any world.
      if (resource == Resource::threads || count == 1) undisturbed = bystander_works();
      operations.finish();
    }
    EXPECT_TRUE(undisturbed && bystander_works());
    scenario.check(operations);
    const std::vector<Error> errors = operations.errors();
    for (const Error& error : errors) {
      EXPECT_NE(error.code, Errc::internal) << error.message();
      EXPECT_NE(error.code, Errc::timeout) << error.message();
    }
    return errors.size();
  }
};

TEST_P(Shortage, OfOneAllocation) { EXPECT_GT(sweep(Resource::memory, 1).runs, 10); }

// More than the memory reserve has pieces.
TEST_P(Shortage, OfFortyAllocationsInARow) { EXPECT_GT(sweep(Resource::memory, 40).runs, 10); }

TEST_P(Shortage, OfOneThread) { EXPECT_EQ(sweep(Resource::threads, 1).runs_with_errors, 0); }

TEST_P(Shortage, OfAllThreads) {
  // `compact` runs on a worker, so its step waits until one can start.
  const bool needs_worker = std::get<0>(GetParam()).name == "pool_conversation";
  sweep(Resource::threads, needs_worker ? 3 : INT64_MAX);
}

INSTANTIATE_TEST_SUITE_P(, Shortage,
                         ::testing::Combine(::testing::ValuesIn(every_scenario()),
                                            ::testing::Values(Backend::automatic, Backend::tcp)),
                         [](const auto& each) {
                           return std::get<0>(each.param).name +
                                  (std::get<1>(each.param) == Backend::tcp ? "_tcp" : "_shm");
                         });

using Exhaustion = WithABystander;

TEST_F(Exhaustion, OfThreadsFailsAReceiveAndLeavesItsMessageQueued) {
  join_bystander(Backend::automatic);
  const auto [host, member] = form_pair(options());
  member.send(numbered(1), 0).detach();
  await_queued(host, 1, 1);
  const RecvOptions allocated{
      .allocator = [](const TensorSpec& spec) { return Tensor::empty(spec.shape, spec.dtype); }};
  std::optional<Error> error;
  // A worker that is still busy with the start-up's events may take the job.
  until([&, &receiver = host] {
    WorldManager().close().value();
    const Injection injection(Resource::threads, 0, INT64_MAX);
    Work<Message> receive = receiver.recv(1, allocated);
    if (!receive.wait_for(patience)) give_up("the receive never ended");
    if (status_of(receiver, 1).queued_messages == 1) error = failure(receive);
    return error.has_value();
  });
  EXPECT_TRUE(is(*error, Errc::resource_exhausted));
  EXPECT_TRUE(contains(error->cause, "thread"));
  EXPECT_EQ(number_in(host.recv(1, allocated)), 1);
}

/// Takes every byte that the heap can give, with the kernel refusing to map more.
class FullHeap {
 public:
  FullHeap() {
    getrlimit(RLIMIT_AS, &before_);
    const rlimit tight{mapped_bytes(), before_.rlim_max};
    setrlimit(RLIMIT_AS, &tight);
    for (std::size_t bytes = mib; bytes >= sizeof(void*); bytes -= bytes > kib ? bytes / 2 : 8) {
      while (void* block = std::malloc(bytes)) {
        *static_cast<void**>(block) = std::exchange(blocks_, block);
      }
    }
  }
  FullHeap(const FullHeap&) = delete;
  FullHeap& operator=(const FullHeap&) = delete;
  ~FullHeap() {
    setrlimit(RLIMIT_AS, &before_);
    while (blocks_ != nullptr) std::free(std::exchange(blocks_, *static_cast<void**>(blocks_)));
  }

 private:
  static rlim_t mapped_bytes() {
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    return pages * static_cast<rlim_t>(getpagesize());
  }

  rlimit before_{};
  void* blocks_ = nullptr;
};

TEST_F(Exhaustion, OfTheRealHeapFailsAReceiveAndLeavesItsMessageQueued) {
  join_bystander(Backend::automatic);
  if (sanitized) GTEST_SKIP() << "a sanitizer cannot run within a limit on the address space";
  const auto [host, member] = form_pair(options_for(Backend::automatic, "victim"));
  const std::vector<Tensor> many(1024, numbered(1, 64 * kib));
  Work<void> send = member.send(many, 0);
  await_queued(host, 1, 1);

  std::optional<Result<Message>> starved;
  std::optional<Result<Message>> timed_out;
  bool undisturbed = false;
  {
    const FullHeap full;
    starved = host.recv(1).wait();
    timed_out = host.recv(1, {.tag = 5, .timeout = 1ms}).wait();
    undisturbed = bystander_works();
  }
  EXPECT_TRUE(is(starved->error(), Errc::resource_exhausted, host, 1));
  EXPECT_TRUE(is(timed_out->error(), Errc::timeout, host, 1));
  EXPECT_TRUE(undisturbed);
  EXPECT_EQ(number_in(finish(host.recv(1)).tensors.back()), 1);
  finish(send);
}

}  // namespace
}  // namespace manyworld::test
