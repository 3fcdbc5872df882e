// Contender: one system on one route, behind the few calls that the cases time.
#pragma once

#include <cstddef>
#include <functional>
#include <manyworld/dtype.hpp>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ranks.hpp"

namespace manyworld::bench {

/// Memory that is bound once and then sent or received into many times, one operation at a time.
/// Messages match in the order of posting. Every call throws if it fails.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual void post_send() = 0;
  virtual void wait_send() = 0;
  virtual void post_recv() = 0;
  virtual void wait_recv() = 0;
};

/// One rank's end of a connection. It outlives its buffers. With more than two ranks it only sums.
class Endpoint {
 public:
  /// Adds the other ranks' values to this one's, and returns when the result is there.
  using Sum = std::function<void()>;

  virtual ~Endpoint() = default;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int ranks() const { return 2; }
  /// Where the memory given to `bind` and `bind_sum` must be.
  [[nodiscard]] virtual Device device() const { return {}; }
  virtual std::unique_ptr<Buffer> bind(std::span<std::byte> memory) = 0;
  virtual Sum bind_sum(std::span<float> values) = 0;
  /// Runs on every rank after the last transfer, and returns when all may exit. Throws if the
  /// traffic took another route than the one claimed.
  virtual void finish() = 0;
};

/// The route between the two hosts of a tools::SlowLink. Manyworld encrypts there.
inline constexpr const char* link_route = "network";
/// Manyworld, with `recv_any` in place of `recv_into`.
inline constexpr const char* recv_any_system = "recv_any";

struct Contender {
  std::string system{};
  std::string route{};
  /// True for a system that every route is compared with, and that `--route` therefore keeps.
  bool baseline = false;
  /// False for one that takes part only in the cases that ask for it.
  bool in_every_case = true;
  /// Runs in each rank, and returns once they are connected.
  std::function<std::unique_ptr<Endpoint>()> connect{};
  /// Runs the command as that many ranks and returns rank 0's result.
  std::function<double(const std::vector<std::string>& argv, int ranks)> launch = run_ranks;
  /// Runs first in every process that a case starts.
  std::function<void()> prepare = [] {};
};

std::vector<Contender> manyworld_contenders(bool gpu);
Contender gloo_contender();
Contender nccl_contender();
std::vector<Contender> mpi_contenders();
Contender bare_ring_contender();
Contender bare_socket_contender();
Contender bare_tls_contender();
Contender bare_link_contender();

}  // namespace manyworld::bench
