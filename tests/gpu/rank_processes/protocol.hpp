// What the forwarding NCCL and a rank's process say to each other over their socket.
#pragma once

#include <cuda.h>
#include <nccl.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <span>
#include <stdexcept>
#include <string>

namespace rank_processes {

/// A `launch` is followed by its calls, and then by the inputs of each. Every request but `abort`
/// is answered. An `abort` that comes while the answer is awaited makes that a failure.
struct Request {
  enum class Kind { version, unique_id, init, launch, abort };

  Kind kind;
  ncclUniqueId id{};
  int size = 0;
  int rank = 0;
  int max_ctas = 0;
  std::size_t calls = 0;
};

/// One call of a group.
struct Call {
  enum class Kind { send, recv, broadcast, reduce, all_reduce, all_gather, reduce_scatter };

  Kind kind;
  std::size_t count;
  ncclDataType_t type;
  /// Or the root.
  int peer = 0;
  ncclRedOp_t op = ncclSum;
  std::size_t input_bytes = 0;
  std::size_t output_bytes = 0;
};

/// The answer to a `launch` that succeeded is followed by the outputs of each call.
struct Answer {
  ncclResult_t result = ncclSuccess;
  std::array<char, 512> error{};
  int version = 0;
  ncclUniqueId id{};
};

inline void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

/// Repeats `step` until it has moved all of `bytes`.
template <class Bytes, class Step>
void move_all(Bytes bytes, Step step) {
  while (!bytes.empty()) {
    const ssize_t moved = step(bytes);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) throw std::runtime_error("the other process has ended");
    bytes = bytes.subspan(static_cast<std::size_t>(moved));
  }
}

template <class T>
void write_all(int socket, const T* values, std::size_t count = 1) {
  move_all(std::as_bytes(std::span(values, count)),
           [&](auto rest) { return ::send(socket, rest.data(), rest.size(), MSG_NOSIGNAL); });
}

template <class T>
void read_all(int socket, T* values, std::size_t count = 1) {
  move_all(std::as_writable_bytes(std::span(values, count)),
           [&](auto rest) { return ::recv(socket, rest.data(), rest.size(), 0); });
}

/// Copies between the GPU and ordinary memory, behind the work that is in `stream`.
inline void copy_and_wait(void* to, const void* from, std::size_t bytes, CUstream stream) {
  if (bytes == 0) return;
  check(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), bytes,
                      stream));
  check(cuStreamSynchronize(stream));
}

}  // namespace rank_processes
