// Builds namespaces, veth pairs and a bridge with iproute2.
#include "chaos/network.hpp"

#include <unistd.h>

#include <stdexcept>

#include "process/child.hpp"
#include "process/output.hpp"
#include "text/format.hpp"

namespace manyworld::tools {
namespace {

using namespace std::chrono_literals;
using Words = std::vector<std::string>;

std::string namespace_name(const std::string& role) {
  return "manyworld-test-" + std::to_string(::getpid()) + "-" + role;
}

std::string host_namespace(int host) { return namespace_name("host" + std::to_string(host)); }
std::string switch_namespace() { return namespace_name("switch"); }
std::string switch_port(int host) { return "port" + std::to_string(host); }

/// Throws std::runtime_error with the command's output if it fails.
void ip(Words words) {
  words.insert(words.begin(), "ip");
  Child child({.argv = words, .capture = Capture::output_and_errors});
  if (child.wait_for(60s).value_or(ExitStatus{}).success()) return;
  throw std::runtime_error("`" + format_command(words) +
                           "` failed: " + child.read_line(0s).value_or(""));
}

}  // namespace

Network::~Network() {
  for (const std::string& name : namespaces_) {
    try {
      ip({"netns", "delete", name});
    } catch (const std::runtime_error& error) {
      print_stderr_line(error.what());
    }
  }
}

std::optional<std::string> Network::create(int hosts) {
  const auto add_namespace = [this](const std::string& name) {
    ip({"netns", "add", name});
    namespaces_.push_back(name);
  };
  try {
    const std::string hub = switch_namespace();
    add_namespace(hub);
    ip({"-n", hub, "link", "add", "name", "bridge0", "up", "type", "bridge"});
    for (int host = 0; host < hosts; ++host) {
      const std::string name = host_namespace(host);
      add_namespace(name);
      ip({"-n", hub, "link", "add", "name", switch_port(host), "up", "master", "bridge0", "type",
          "veth", "peer", "name", "eth0", "netns", name});
      ip({"-n", name, "address", "add", address(host) + "/24", "dev", "eth0"});
      ip({"-n", name, "link", "set", "eth0", "up"});
      ip({"-n", name, "link", "set", "lo", "up"});
    }
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return std::nullopt;
}

std::string Network::address(int host) { return "192.0.2." + std::to_string(host + 1); }

Words Network::on(int host) { return {"ip", "netns", "exec", host_namespace(host)}; }

void Network::cut(int host) {
  ip({"-n", switch_namespace(), "link", "set", switch_port(host), "nomaster"});
}

void Network::heal(int host) {
  ip({"-n", switch_namespace(), "link", "set", switch_port(host), "master", "bridge0"});
}

}  // namespace manyworld::tools
