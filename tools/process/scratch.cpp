// Asks the kernel for a fresh directory and a free port.
#include "process/scratch.hpp"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>

namespace manyworld::tools {

TemporaryDirectory::TemporaryDirectory()
    : path_(std::filesystem::absolute(std::filesystem::temp_directory_path()) /
            "manyworld-XXXXXX") {
  if (::mkdtemp(path_.data()) == nullptr) fail(errno, "cannot make the directory " + path_);
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

bool TemporaryDirectory::empty() const { return std::filesystem::is_empty(path_); }

Port::Port() {
  // The wildcard of both families keeps the port for every address that a host may listen on.
  for (const int family : {AF_INET6, AF_INET}) {
    holder_ = Descriptor(::socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int off = 0;
    if (family == AF_INET6)
      ::setsockopt(holder_.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    // With a wildcard, a sockaddr_in is a prefix of this.
    sockaddr_in6 local{};
    local.sin6_family = static_cast<sa_family_t>(family);
    socklen_t size = sizeof local;
    auto* const address = reinterpret_cast<sockaddr*>(&local);
    // SO_REUSEADDR comes last: with it, the kernel may pick a port that another holder has.
    const int on = 1;
    if (::bind(holder_.get(), address, size) == 0 &&
        ::getsockname(holder_.get(), address, &size) == 0 &&
        ::setsockopt(holder_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0) {
      number_ = ntohs(local.sin6_port);
      return;
    }
  }
  fail(errno, "cannot find a free port");
}

std::string Port::address(std::string_view host) const {
  return std::string(host) + ":" + std::to_string(number_);
}

}  // namespace manyworld::tools
