// Starts driven_process_main.cpp's program, writes its commands and reads its answers.
#include "support/driven_process.hpp"

#include <gtest/gtest.h>

#include <csignal>
#include <iomanip>
#include <utility>

#include "support/built_file.hpp"
#include "support/gpus.hpp"

namespace manyworld::test {

DrivenProcess::DrivenProcess(Environment environment, std::vector<std::string> prefix) {
  std::string& path = environment["LD_LIBRARY_PATH"];
  const std::string usual = child_library_path();
  path += (path.empty() || usual.empty() ? "" : ":") + usual;
  prefix.emplace_back(built_file(MANYWORLD_DRIVEN_PROCESS));
  process_ = std::make_unique<tools::Child>(
      tools::ChildOptions{.argv = std::move(prefix), .environment = std::move(environment)});
}

DrivenProcess::DrivenProcess(const WorldOptions& options, int rank, Where where) : DrivenProcess() {
  join(options, rank, where);
}

DrivenProcess& DrivenProcess::operator=(DrivenProcess&& other) noexcept {
  kill();
  process_ = std::move(other.process_);
  ended_ = other.ended_;
  return *this;
}

void DrivenProcess::join(const WorldOptions& options, int rank, Where where) {
  require_success(try_join(options, rank, where), {"join", where});
}

Result<int> DrivenProcess::try_join(const WorldOptions& options, int rank, Where where) {
  const bool has_gpu = options.device && options.device->type == DeviceType::cuda;
  return ask({"join", where}, std::quoted(options.name), rank, options.size, options.address,
             to_string(options.backend), options.timeout.value_or(long_timeout).count(),
             options.transfer_timeout.value_or(0s).count(), options.inline_limit,
             options.shared_memory, options.connect_early, has_gpu ? options.device->index : -1,
             std::quoted(options.socket_directory));
}

void DrivenProcess::wait_ready(Where where) { run({"ready", where}); }

void DrivenProcess::send(int dst, int number, std::size_t bytes, Tag tag, Where where) {
  run({"send", where}, dst, number, bytes, tag);
}

void DrivenProcess::post(int dst, int number, std::size_t bytes, Tag tag, Where where) {
  run({"post", where}, dst, number, bytes, tag);
}

int DrivenProcess::receive(int src, Where where) { return run({"receive", where}, src); }

void DrivenProcess::post_receive(int src, std::size_t bytes, Where where) {
  run({"post_receive", where}, src, bytes);
}

Error DrivenProcess::await_closed(Where where) { return ask({"closed", where}).error(); }

tools::ExitStatus DrivenProcess::exit(const std::string& command, Where where) {
  ended_ = true;
  if (!command.empty()) process_->write(command + '\n');
  process_->close_input();
  const auto status = process_->wait_for(patience);
  if (!status) give_up("the driven process did not exit", where);
  return *status;
}

void DrivenProcess::kill() {
  if (!process_ || std::exchange(ended_, true)) return;
  const tools::ExitStatus status = process_->kill();
  EXPECT_EQ(status.signal, SIGKILL) << "the driven process " << to_string(status);
}

Result<int> DrivenProcess::exchange(const std::string& line, Where where) {
  process_->write(line + '\n');
  const std::string answer = process_->read_line(per_command_).value_or("");
  std::istringstream words(answer);
  std::string kind;
  int value = 0;
  words >> kind >> value;
  if (kind == "ok") return value;
  if (kind != "error") {
    const auto status = process_->wait_for(moment);
    give_up("\"" + line + "\" was answered with \"" + answer + "\", and the process " +
                (status ? to_string(*status) : "still runs"),
            where);
  }
  Error error{.code = static_cast<Errc>(value)};
  words >> error.rank >> std::quoted(error.world) >> std::quoted(error.cause);
  return error;
}

int DrivenProcess::require_success(const Result<int>& answer, Command command) {
  if (answer) return *answer;
  give_up(std::string("\"") + command.name + "\" failed: " + answer.error().message(),
          command.where);
}

}  // namespace manyworld::test
