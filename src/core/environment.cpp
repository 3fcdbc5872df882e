// Reads values that people have typed into environment variables and small files.
#include "core/environment.hpp"

#include <cstdlib>

#include "core/text.hpp"

namespace manyworld::detail {

std::string_view unquoted(std::string_view text) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  text = trimmed(text);
  while (text.size() >= 2 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'')) {
    text = trimmed(text.substr(1, text.size() - 2));
  }
  return text;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (;;) {
    parts.push_back(text.substr(0, text.find(separator)));
    if (parts.back().size() == text.size()) return parts;
    text.remove_prefix(parts.back().size() + 1);
  }
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return std::string(unquoted(value == nullptr ? "" : value));
}

std::optional<bool> switch_variable(const char* name) {
  const std::string value = lowercase(variable(name));
  if (value.empty()) return {};
  if (value == "1" || value == "true") return true;
  if (value == "0" || value == "false") return false;
  throw_error(Errc::invalid_argument, name, " must be 1 or 0, not ", quoted(variable(name)));
}

}  // namespace manyworld::detail
