// Looks for the variables that let a rank on another machine in.
#include "text/token_check.hpp"

#include "core/environment.hpp"
#include "core/text.hpp"

namespace manyworld::tools {

std::optional<std::string> missing_token() {
  using detail::variable;
  // The library checks the values.
  const std::string strangers = detail::lowercase(variable("MANYWORLD_ALLOW_STRANGERS"));
  if (!variable("MANYWORLD_TOKEN").empty() || !variable("MANYWORLD_TOKEN_FILE").empty() ||
      (!strangers.empty() && strangers != "0" && strangers != "false")) {
    return std::nullopt;
  }
  return "ranks on several machines need a token: set MANYWORLD_TOKEN to the same secret on each, "
         "or MANYWORLD_TOKEN_FILE to a file that holds it; on a network that you trust, "
         "MANYWORLD_ALLOW_STRANGERS=1 admits anybody";
}

bool is_loopback(std::string_view address) {
  return address.starts_with("127.") || detail::lowercase(address).starts_with("localhost:") ||
         address.starts_with("[::1]:");
}

}  // namespace manyworld::tools
