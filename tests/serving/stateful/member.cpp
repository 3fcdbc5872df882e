// Starts a replica's process, and talks to it.
#include "serving/stateful/member.hpp"

#include <csignal>
#include <sstream>

namespace manyworld::stateful {
namespace {

std::vector<std::string> command_for(const Options& options, const Role& role) {
  std::vector<std::string> argv{tools::own_executable(),
                                "--scenario=" + options.scenario,
                                "--timeout=" + std::to_string(options.timeout),
                                "--model=" + role.model,
                                "--stage=" + std::to_string(role.stage),
                                "--mode=" + role.mode,
                                "--version=" + role.version,
                                "--name=" + role.name};
  for (const std::string& leader : role.leaders) argv.push_back("--leader=" + leader);
  return argv;
}

}  // namespace

Member::Member(const Options& options, Role role)
    : role_(std::move(role)), process_({.argv = command_for(options, role_)}) {}

Usage Member::usage() {
  process_.write("usage\n");
  const std::string line = process_.read_line(patience).value_or("no answer");
  require(line.starts_with("usage "), role_.name + ": " + line);
  Usage usage;
  std::istringstream(line.substr(line.find(' '))) >> usage.heap_bytes >> usage.resident_bytes >>
      usage.objects >> usage.requests;
  return usage;
}

void Member::kill() {
  const tools::ExitStatus status = process_.kill();
  require(status.signal == SIGKILL, role_.name + ' ' + to_string(status));
  require_no_more_output();
}

void Member::drain() {
  process_.write("drain\n");
  const std::optional<tools::ExitStatus> status = process_.wait_for(patience);
  require(status && status->success(),
          role_.name + ' ' + (status ? to_string(*status) : "did not drain"));
  require_no_more_output();
}

void Member::require_no_more_output() {
  const std::optional<std::string> line = process_.read_line(patience);
  require(!line, role_.name + ": " + line.value_or(""));
}

}  // namespace manyworld::stateful
