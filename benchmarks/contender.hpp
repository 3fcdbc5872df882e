// Contender: one system on one route, behind the few calls that the cases time.
#pragma once

#include <cstddef>
#include <functional>
#include <manyworld/dtype.hpp>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "pair.hpp"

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

/// One of the two ends of a connection. It outlives its buffers.
class Endpoint {
 public:
  /// Adds the other rank's values to this one's, and returns when the result is there.
  using Sum = std::function<void()>;

  virtual ~Endpoint() = default;
  [[nodiscard]] virtual int rank() const = 0;
  /// Where the memory given to `bind` and `bind_sum` must be.
  [[nodiscard]] virtual Device device() const { return {}; }
  virtual std::unique_ptr<Buffer> bind(std::span<std::byte> memory) = 0;
  virtual Sum bind_sum(std::span<float> values) = 0;
  /// Runs on both ranks after the last transfer, and returns when both may exit. Throws if the
  /// traffic took another route than the one claimed.
  virtual void finish() = 0;
};

struct Contender {
  std::string system{};
  std::string route{};
  /// True for a system that every route is compared with, and that `--route` therefore keeps.
  bool baseline = false;
  /// Runs in each of the two ranks, and returns once they are connected.
  std::function<std::unique_ptr<Endpoint>()> connect{};
  /// Runs the command as two ranks and returns rank 0's result.
  std::function<double(const std::vector<std::string>& argv)> launch = run_pair;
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

}  // namespace manyworld::bench
