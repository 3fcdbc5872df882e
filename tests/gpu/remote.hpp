// Remote: a GPU process that a test drives, freezes and kills.
#pragma once

#include <map>
#include <sstream>
#include <string>

#include "process/child.hpp"
#include "support/payloads.hpp"

namespace manyworld::test {

using Environment = std::map<std::string, std::string>;

/// It finds CUDA and NCCL on its LD_LIBRARY_PATH. It acts in the world that it joined last or was
/// told to "use", which for messages must have two ranks. remote_main.cpp has the commands.
class Remote {
 public:
  /// A LD_LIBRARY_PATH in `environment` goes before the usual one.
  explicit Remote(Environment environment = {});
  Remote(Remote&&) = default;
  /// Fails the test if the process has died by itself, as when the double finds a misuse.
  ~Remote();

  /// Passes on the options that these tests vary.
  Result<int> try_join(const WorldOptions& options, int rank);
  void join(const WorldOptions& options, int rank) { try_join(options, rank).value(); }

  /// Gives a command, and returns its answer or the library's error.
  template <class... Words>
  Result<int> ask(const Words&... words) {
    std::ostringstream line;
    ((line << words << ' '), ...);
    return exchange(line.str());
  }
  /// The same for a command that must succeed.
  template <class... Words>
  int run(const Words&... words) {
    return ask(words...).value();
  }

  /// Lets `main` return, and waits for the process to end.
  tools::ExitStatus exit();
  void kill();
  void freeze() { process_->freeze(); }
  void thaw() { process_->thaw(); }

 private:
  Result<int> exchange(const std::string& command);

  std::unique_ptr<tools::Child> process_;
};

/// A folder whose `library` cannot be loaded, for LD_LIBRARY_PATH: "libcuda" or "libnccl".
std::string folder_without(const std::string& library);

}  // namespace manyworld::test
