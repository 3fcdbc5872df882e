// RankProcess: the use of one manyworld_nccl_rank process.
#pragma once

namespace rank_processes {

/// Starting CUDA and NCCL takes a second, so processes are used again, and end with this one.
class RankProcess {
 public:
  /// Takes the process that has been idle longest, or starts one. Throws if it cannot.
  RankProcess();
  RankProcess(const RankProcess&) = delete;
  RankProcess& operator=(const RankProcess&) = delete;
  ~RankProcess();

  [[nodiscard]] int socket() const { return socket_; }

 private:
  int socket_ = -1;
};

}  // namespace rank_processes
