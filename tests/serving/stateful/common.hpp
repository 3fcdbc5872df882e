// What the run and its replicas share: options, and the form of steps and outputs.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "manyworld/serving.hpp"

namespace manyworld::stateful {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Words = std::vector<std::uint64_t>;

inline constexpr Duration patience = 120s;
inline constexpr int stages = 2;
/// The first has conversations and streams. The second has only conversations, so that its last
/// stage can run batches too.
inline constexpr const char* streaming_model = "streaming";
inline constexpr const char* batching_model = "batching";

struct Options {
  std::string scenario = "faults";
  int conversations = 10'000;
  int streams = 10'000;
  int faults = 300;
  int callers = 32;
  double timeout = 0.5;
  std::uint64_t seed = 1;

  [[nodiscard]] bool has_faults() const { return scenario == "faults"; }
  [[nodiscard]] WorldOptions world() const {
    // The other scenarios have no freeze to notice.
    const std::chrono::duration<double> seconds(has_faults() ? timeout : 60);
    return {.timeout = std::chrono::round<Duration>(seconds)};
  }
};

struct Role {
  std::string model{};
  int stage = 0;
  /// plain, generator, batches or async.
  std::string mode{};
  std::string version{};
  std::string name{};
  std::vector<std::string> leaders{};
};

/// A request's tag. A step whose tag is `failing_step + S` fails half done at stage S.
///
/// A step has two tensors: how many tokens came before it and their hash, and its own tokens. A
/// stream's request has its length and the hash to start from. Each of its outputs has its index, a
/// random token, and the hash of all tokens so far. Each stage adds its version to the metadata.
enum : Tag { stream_request, sound_step, failing_step };

inline std::uint64_t hash_with(std::uint64_t hash, std::uint64_t token) {
  return ((hash ^ token) * 0x9e3779b97f4a7c15U >> 7U) + hash + 1;
}

inline Tensor tensor_of(const Words& words) {
  Tensor tensor = Tensor::empty({static_cast<std::int64_t>(words.size())}, uint64);
  std::ranges::copy(words, tensor.values<std::uint64_t>().begin());
  return tensor;
}

inline std::span<const std::uint64_t> words_in(const Message& message, std::size_t tensor = 0) {
  return message.tensors.at(tensor).values<std::uint64_t>();
}

inline void require(bool condition, const std::string& otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

struct Usage {
  /// What malloc has handed out. It is 0 under a sanitizer.
  std::int64_t heap_bytes = 0;
  std::int64_t resident_bytes = 0;
  /// For a replica: the states and generators that exist, and the requests that it has had.
  std::int64_t objects = 0;
  std::int64_t requests = 0;
};

/// Of this process.
Usage own_usage();

/// Runs a replica. It obeys the lines `usage` and `drain`, and prints `violation TEXT` if a handler
/// is given what it must not be.
int serve(const Options& options, const Role& role);

}  // namespace manyworld::stateful
