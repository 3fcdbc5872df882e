// The calls to MPI: Isend, Irecv and Wait on reused buffers, and Allreduce in place.
#include "systems/mpi_module.hpp"

#include <mpi.h>

#include <exception>
#include <stdexcept>
#include <utility>

namespace manyworld::bench {
namespace {

// No status is checked, because MPI's default handler ends both ranks at any error.

int to_count(std::size_t count) {
  if (!std::in_range<int>(count)) throw std::runtime_error("the size is too large for MPI");
  return static_cast<int>(count);
}

class MpiBuffer final : public Buffer {
 public:
  MpiBuffer(std::span<std::byte> memory, int other)
      : data_(memory.data()), count_(to_count(memory.size())), other_(other) {}

  void post_send() override {
    MPI_Isend(data_, count_, MPI_BYTE, other_, tag, MPI_COMM_WORLD, &send_);
  }
  void wait_send() override { MPI_Wait(&send_, MPI_STATUS_IGNORE); }
  void post_recv() override {
    MPI_Irecv(data_, count_, MPI_BYTE, other_, tag, MPI_COMM_WORLD, &recv_);
  }
  void wait_recv() override { MPI_Wait(&recv_, MPI_STATUS_IGNORE); }

 private:
  static constexpr int tag = 0;

  void* data_;
  int count_;
  int other_;
  MPI_Request send_ = MPI_REQUEST_NULL;
  MPI_Request recv_ = MPI_REQUEST_NULL;
};

class MpiEndpoint final : public Endpoint {
 public:
  MpiEndpoint() {
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
    // TCP connects at the first message, and that delay would end the warm-up too early.
    MPI_Barrier(MPI_COMM_WORLD);
  }
  MpiEndpoint(const MpiEndpoint&) = delete;
  MpiEndpoint& operator=(const MpiEndpoint&) = delete;

  // After a failure, MPI_Finalize would wait for the other rank, which is ended only when this one
  // exits.
  ~MpiEndpoint() override {
    if (std::uncaught_exceptions() == 0) MPI_Finalize();
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int ranks() const override { return ranks_; }

  std::unique_ptr<Buffer> bind(std::span<std::byte> memory) override {
    return std::make_unique<MpiBuffer>(memory, 1 - rank_);
  }

  Sum bind_sum(std::span<float> values) override {
    return [data = values.data(), count = to_count(values.size())] {
      MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    };
  }

  // The route needs no check: mpirun was given no other.
  void finish() override { MPI_Barrier(MPI_COMM_WORLD); }

 private:
  int rank_ = 0;
  int ranks_ = 0;
};

}  // namespace
}  // namespace manyworld::bench

void manyworld_bench_connect_mpi(std::unique_ptr<manyworld::bench::Endpoint>& endpoint) {
  endpoint = std::make_unique<manyworld::bench::MpiEndpoint>();
}
