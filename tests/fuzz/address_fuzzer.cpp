// Fuzzes the parsers of addresses and init methods. Neither resolves a name or opens a file.
#include "core/text.hpp"
#include "harness.hpp"
#include "link/address.hpp"
#include "manyworld/startup.hpp"

namespace manyworld::detail::fuzz {
namespace {

void check_address(std::string_view text) {
  const Address address = parse_address(text, "address");
  require(!address.host.empty() && harmless(address.text()), "an address is harmless text");
  try {
    const Address again = parse_address(address.text(), "address");
    require(again.host == address.host && again.port == address.port, "an address round-trips");
  } catch (const Exception&) {
    require(false, "an address's own text is accepted");
  }
  const std::optional<Endpoint> endpoint =
      Endpoint::numeric(address.host, address.port.value_or(0));
  if (!endpoint) return;
  require(endpoint->port() == address.port.value_or(0), "an endpoint keeps its port");
  require(Endpoint::numeric(endpoint->host(), endpoint->port()) == endpoint,
          "an endpoint round-trips");
}

void check_init_method(std::string_view text) {
  const WorldOptions options = options_from_env(text);
  require(options.rank >= 0 && options.rank < options.size, "a rank is within its world");
  require(options.address.empty() != options.lookup.empty(), "there is one way to the host");
  if (options.address.empty()) return;
  const std::string written =
      cat("tcp://", options.address, "?rank=", options.rank, "&world_size=", options.size);
  try {
    const WorldOptions again = options_from_env(written);
    require(again.address == options.address && again.rank == options.rank &&
                again.size == options.size,
            "an init method round-trips");
  } catch (const Exception&) {
    require(false, "an init method that is written out in full is accepted");
  }
}

void refuses_cleanly(void (*check)(std::string_view), std::string_view text) {
  const AllocationBound bound((std::size_t{64} << 10U) + 256 * text.size());
  try {
    check(text);
  } catch (const Exception& error) {
    const std::string& cause = error.error().cause;
    require(error.code() == Errc::invalid_argument, "a refusal is typed");
    require(!cause.empty() && cause.size() < 4096 && harmless(cause), "a refusal is a short line");
  }
}

}  // namespace

std::vector<Buffer> seeds() {
  std::vector<Buffer> all;
  for (const char* text :
       {"127.0.0.1:29500", " leader.example:0 ", "localhost", "::1", "[::1]:80",
        "[fe80::1%lo]:65535", "::ffff:127.0.0.1", "tcp://[::1]:1/?rank=0&world_size=2",
        "env://?rank=1&world_size=2&use_libuv=0", "\"FILE:///tmp/a?world_size=+1&rank='0'\"",
        "store://a:1/b?rank=0&world_size=1"}) {
    all.push_back(copy_of(bytes_of(text)));
  }
  return all;
}

void test_one(ConstBytes input) {
  refuses_cleanly(check_address, text_of(input));
  refuses_cleanly(check_init_method, text_of(input));
}

}  // namespace manyworld::detail::fuzz
