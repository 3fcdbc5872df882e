// One process of the soak: it streams to every peer, runs collectives, and checks all it gets.
#pragma once

#include <string>
#include <vector>

#include "manyworld/options.hpp"

namespace manyworld::soak {

/// Every process is in every world. Process W is the host of world W, so each hosts one.
struct ProcessOptions {
  int process = 0;
  int size = 0;
  Backend backend = Backend::automatic;
  /// Whether TCP links are encrypted, wherever the processes are. Otherwise none is.
  bool encrypted = false;
  /// Zero means the library's default.
  Duration timeout{};
  /// Zero means a paced mix of sizes; otherwise messages of this size, flat out.
  std::size_t bytes = 0;
  /// Lets all worlds but the last share memory across network namespaces.
  std::string socket_directory{};
  /// A planted fault, to show that the soak finds it: corrupt, crash, hang or leak.
  std::string sabotage{};
  /// One for each world.
  std::vector<std::string> addresses{};
};

/// The backend's name, or `tls` for `tcp` with encryption.
std::string backend_name(const ProcessOptions& options);
void set_backend(ProcessOptions& options, const std::string& name);

std::vector<std::string> to_words(const ProcessOptions& options);
ProcessOptions process_options_from(const std::vector<std::string>& words);

/// Runs until its input ends. It reads these lines:
///
///     probe ABSENT   Answers once there has been progress with everybody; or, unless ABSENT is -1,
///                    once that process is seen as lost and messages with the others go on.
///     explain        Prints its status to standard error.
///
/// It answers `ok DESCRIPTORS THREADS RESIDENT MESSAGES BYTES COLLECTIVES LOSSES ROUTE...`, with
/// counts since its last answer. At any time it may print `violation TEXT`.
int run_process(const ProcessOptions& options);

}  // namespace manyworld::soak
