// Speaks the line protocol of remote_main.cpp.
#include "gpu/remote.hpp"

#include <gtest/gtest.h>

#include <csignal>
#include <cstdlib>
#include <iomanip>
#include <utility>

#include "support/gpus.hpp"

namespace manyworld::test {

Remote::Remote(Environment environment) {
  std::string& path = environment["LD_LIBRARY_PATH"];
  const auto append = [&](const std::string& more) { path += (path.empty() ? "" : ":") + more; };
  if (on_double()) append(double_folder());
  if (const char* inherited = std::getenv("LD_LIBRARY_PATH")) append(inherited);
  process_ = std::make_unique<tools::Child>(
      tools::ChildOptions{.argv = {MANYWORLD_REMOTE}, .environment = std::move(environment)});
}

Remote::~Remote() { kill(); }

void Remote::kill() {
  if (!process_) return;
  const tools::ExitStatus status = std::exchange(process_, nullptr)->kill();
  EXPECT_EQ(status.signal, SIGKILL) << "the remote process " << to_string(status);
}

tools::ExitStatus Remote::exit() {
  const auto process = std::exchange(process_, nullptr);
  process->close_input();
  const auto status = process->wait_for(patience);
  if (!status) give_up("the remote process did not exit");
  return *status;
}

Result<int> Remote::try_join(const WorldOptions& options, int rank) {
  const bool has_gpu = options.device && options.device->type == DeviceType::cuda;
  return ask("join", options.name, rank, options.size, options.address, to_string(options.backend),
             options.timeout.value_or(long_timeout).count(), options.shared_memory,
             options.connect_early, has_gpu ? options.device->index : -1);
}

Result<int> Remote::exchange(const std::string& command) {
  process_->write(command + '\n');
  const std::string line = process_->read_line(patience).value_or("");
  std::istringstream answer(line);
  std::string kind;
  int value = 0;
  answer >> kind >> value;
  if (kind == "ok") return value;
  if (kind != "error") give_up("\"" + command + "\" was answered with \"" + line + "\"");
  Error error{.code = static_cast<Errc>(value)};
  answer >> std::quoted(error.cause);
  return error;
}

std::string folder_without(const std::string& library) {
  return std::string(MANYWORLD_BROKEN_LIBRARIES) + "/" + library;
}

}  // namespace manyworld::test
