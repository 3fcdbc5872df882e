// Finds a message's tensor by its name.
#include "manyworld/message.hpp"

#include <algorithm>

#include "manyworld/error.hpp"

namespace manyworld {

const Tensor& Message::operator[](std::string_view name) const {
  const auto index = static_cast<std::size_t>(std::ranges::find(names, name) - names.begin());
  if (index < std::min(names.size(), tensors.size())) return tensors[index];
  std::string known;
  for (const std::string& each : names) known += (known.empty() ? "\"" : ", \"") + each + '"';
  throw Exception({.code = Errc::invalid_argument,
                   .cause = "the message has no tensor named \"" + std::string(name) + "\"; " +
                            (known.empty() ? "its tensors have no names" : "it has " + known)});
}

}  // namespace manyworld
