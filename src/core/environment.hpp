// Reads values that people have typed into environment variables and small files.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace manyworld::detail {

/// Without the white space and the pairs of quotes around it, as `docker --env-file` and editors on
/// Windows leave them.
std::string_view unquoted(std::string_view text);

/// The parts between the separators: at least one, and empty ones too.
std::vector<std::string_view> split(std::string_view text, char separator);

/// The variable's value, unquoted. Empty if it is not set.
std::string variable(const char* name);
/// A variable that is 1 or 0, or true or false. Throws Exception for any other value.
std::optional<bool> switch_variable(const char* name);

}  // namespace manyworld::detail
