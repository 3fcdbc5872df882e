// Speaks the line protocol of puppet_main.cpp.
#include "chaos/puppet.hpp"

#include <iomanip>
#include <sstream>

namespace manyworld::test {
namespace {

template <class... Words>
std::string line_of(const Words&... words) {
  std::ostringstream line;
  ((line << words << ' '), ...);
  return line.str();
}

}  // namespace

Puppet::Puppet() : process_({.argv = {MANYWORLD_PUPPET}}) {}

Puppet::Puppet(const WorldOptions& options, int rank) : Puppet() { join(options, rank); }

void Puppet::join(const WorldOptions& options, int rank, Where where) {
  run(line_of("join", std::quoted(options.name), rank, options.size, options.address,
              to_string(options.backend), options.timeout.value_or(long_timeout).count(),
              options.inline_limit, options.transfer_timeout.value_or(0s).count()),
      where);
}

void Puppet::wait_ready(Where where) { run("ready", where); }

void Puppet::send(int dst, int number, std::size_t bytes, Tag tag, Where where) {
  run(line_of("send", dst, number, bytes, tag), where);
}

void Puppet::post(int dst, int number, std::size_t bytes, Tag tag, Where where) {
  run(line_of("post", dst, number, bytes, tag), where);
}

int Puppet::receive(int src, Where where) { return run(line_of("receive", src), where); }

void Puppet::post_receive(int src, std::size_t bytes, Where where) {
  run(line_of("post_receive", src, bytes), where);
}

Error Puppet::await_closed(Where where) { return ask("closed", where).error(); }

Result<int> Puppet::ask(const std::string& command, Where where) {
  process_.write(command + '\n');
  const std::string line = process_.read_line(patience).value_or("");
  std::istringstream answer(line);
  std::string kind;
  int value = 0;
  answer >> kind >> value;
  if (kind == "ok") return value;
  if (kind != "error") {
    const auto status = process_.wait_for(moment);
    give_up("\"" + command + "\" was answered with \"" + line + "\", and the puppet " +
                (status ? to_string(*status) : "still runs"),
            where);
  }
  Error error{.code = static_cast<Errc>(value)};
  answer >> error.rank >> std::quoted(error.world) >> std::quoted(error.cause);
  return error;
}

int Puppet::run(const std::string& command, Where where) {
  const Result<int> result = ask(command, where);
  if (!result) give_up("\"" + command + "\" failed: " + result.error().message(), where);
  return *result;
}

tools::ExitStatus Puppet::exit(const std::string& command, Where where) {
  if (!command.empty()) process_.write(command + '\n');
  process_.close_input();
  const auto status = process_.wait_for(patience);
  if (!status) give_up("the puppet did not exit", where);
  return *status;
}

void talk(const World& world, Puppet& puppet, int puppet_rank, Where where) {
  for (const std::size_t bytes : {small, large}) {
    Work<void> send = world.send(numbered(1, bytes), puppet_rank);
    puppet.post(world.rank(), 2, bytes, 0, where);
    if (number_in(world.recv(puppet_rank), where) != 2 ||
        puppet.receive(world.rank(), where) != 1) {
      give_up("the wrong message arrived", where);
    }
    finish(send, where);
    puppet.run("finish", where);
  }
}

}  // namespace manyworld::test
