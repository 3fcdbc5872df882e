// Collectives are right, and heal, with each rank in a process of its own: 128 of them with
// MANYWORLD_TEST_FULL set.
#include <cstdlib>
#include <future>

#include "support/driven_process.hpp"
#include "support/fixture.hpp"

namespace manyworld::test {
namespace {

class LargeWorld : public WorldTest, public ::testing::WithParamInterface<Backend> {
 protected:
  void SetUp() override {
    shared_ = options(size_);
    shared_.backend = GetParam();
    shared_.timeout = full_ ? 5 * short_timeout : short_timeout;
    ranks_.resize(static_cast<std::size_t>(size_));
    on_all([&](DrivenProcess& process, int rank) { process.join(shared_, rank); });
  }

  /// Runs `job` for all ranks at once.
  void on_all(const std::function<void(DrivenProcess&, int rank)>& job) {
    std::vector<std::future<void>> jobs;
    jobs.reserve(ranks_.size());
    for (int rank = 0; rank < size_; ++rank) {
      if (full_) process_of(rank).allow(long_timeout);
      jobs.push_back(std::async(std::launch::async, job, std::ref(process_of(rank)), rank));
    }
    for (std::future<void>& each : jobs) each.get();
  }

  /// The small ones go with their entries, and the large ones over the links.
  void check_collectives() {
    on_all([](DrivenProcess& process, int) { process.wait_ready(); });
    for (const int count : {3, 160'000 / size_}) {
      on_all([&](DrivenProcess& process, int) { process.run("every_collective_of", count); });
    }
  }

  /// The others are in a sum when `fault` strikes the victim.
  void replace(int victim, void (DrivenProcess::*fault)()) {
    on_all([&](DrivenProcess& process, int rank) {
      if (rank != victim) process.run("post_sum", 1, 1000);
    });
    (process_of(victim).*fault)();
    on_all([&](DrivenProcess& process, int rank) {
      if (rank == victim) return;
      const Result<int> sum = process.ask("summed");
      ASSERT_FALSE(sum);
      EXPECT_TRUE(is(sum.error(), Errc::peer_lost));
      EXPECT_EQ(sum.error().rank, victim) << sum.error().cause;
    });
    process_of(victim).kill();
    process_of(victim) = DrivenProcess(shared_, victim);
    on_all([&](DrivenProcess& process, int rank) {
      if (rank != victim) process.run("regroup");
      process.run("post_sum", rank, 1000);
      process.run("finish");
      EXPECT_EQ(process.run("summed"), size_ * (size_ - 1) / 2);
    });
  }

  DrivenProcess& process_of(int rank) { return ranks_.at(static_cast<std::size_t>(rank)); }
  [[nodiscard]] int size() const { return size_; }

 private:
  bool full_ = std::getenv("MANYWORLD_TEST_FULL") != nullptr;
  int size_ = full_ ? 128 : 9;
  WorldOptions shared_;
  std::vector<DrivenProcess> ranks_;
};

TEST_P(LargeWorld, FormsWithNoLossAndItsCollectivesAreRightAndHeal) {
  check_collectives();
  on_all([](DrivenProcess& process, int) { EXPECT_EQ(process.run("losses"), 0); });

  const int killed = size() / 2;
  const int frozen = 1;
  replace(killed, &DrivenProcess::kill);
  replace(frozen, &DrivenProcess::freeze);
  replace(0, &DrivenProcess::kill);
  check_collectives();
  on_all([&](DrivenProcess& process, int rank) {
    const std::map<int, int> since_restart{{killed, 2}, {frozen, 1}, {0, 0}};
    EXPECT_EQ(process.run("losses"), since_restart.contains(rank) ? since_restart.at(rank) : 3);
  });
}

INSTANTIATE_TEST_SUITE_P(Links, LargeWorld, ::testing::Values(Backend::automatic, Backend::tcp),
                         [](const auto& each) { return std::string(to_string(each.param)); });

}  // namespace
}  // namespace manyworld::test
