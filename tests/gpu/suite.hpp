// The fixtures of the GPU tests. The test's own process is one rank, on GPU 0, and every other rank
// is a process of its own, which is what lets NCCL run on a machine with one GPU.
#pragma once

#include <optional>
#include <string>

#include "gpu/driver.hpp"
#include "support/driven_process.hpp"
#include "support/fixture.hpp"
#include "support/gpus.hpp"

/// Skips a test that needs the double's settings or gauges.
#define REQUIRE_DOUBLE() \
  if (!on_double()) GTEST_SKIP() << "it needs the double"

namespace manyworld::test {

inline constexpr Device cpu{};
inline constexpr Device gpu = cuda(0);

class GpuTest : public WorldTest {
 protected:
  void SetUp() override { gpus_ = load_gpus(); }
  [[nodiscard]] int gpus() const { return gpus_; }

  /// Options for a world of two, with GPU 0 as the device.
  WorldOptions gpu_options(Backend backend, std::string name = "test");
  /// Joins from the one manager of this process.
  World join_here(WorldOptions options, int rank = 0);

  /// A process that NCCL accepts as the peer of this one, even if they must share the GPU.
  DrivenProcess start_process(Environment environment = {}) const;
  /// Has `process` join as the other rank of `world`, and waits for the session. With the backend
  /// `nccl` it takes GPU 1 if there is one.
  void admit(DrivenProcess& process, WorldOptions options, const World& world,
             Where where = Where::here()) const;
  DrivenProcess start_peer(const WorldOptions& options, const World& world,
                           Where where = Where::here()) const;

 private:
  int gpus_ = 0;
  TestManager* here_ = nullptr;
};

/// Runs on each GPU route.
class GpuRoutes : public GpuTest, public ::testing::WithParamInterface<RouteCase> {
 protected:
  WorldOptions route_options(std::string name = "test");
};

/// A folder for LD_LIBRARY_PATH in which `library`, "libcuda" or "libnccl", cannot be loaded.
std::string folder_without(const std::string& library);

/// Opens GPU 0, and returns the pinned memory that it keeps from then on. 0 on a real GPU.
std::int64_t pinned_bytes_of_open_gpu();

int other_rank(const World& world);

/// `numbered` on GPU 0, and `number_in` for a tensor that must be there.
Tensor numbered_on_gpu(int number, std::size_t bytes = large);
int number_on_gpu(const Tensor& tensor, Where where = Where::here());
int number_on_gpu(Work<Message>& receive, Where where = Where::here());
int number_on_gpu(Work<Message>&& receive, Where where = Where::here());

/// Sends a GPU tensor each way, and fails the test unless both arrive whole.
void talk(const World& world, DrivenProcess& process, Where where = Where::here());
/// Whether all payload bytes so far, and some in each direction, went by `route`.
::testing::AssertionResult carried_by(const World& world, Route route);

}  // namespace manyworld::test
