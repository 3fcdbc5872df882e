// Reads the values of command-line flags. CLI11 would take 010 for eight, and let "nan" through.
#pragma once

#include <charconv>
#include <chrono>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace manyworld::tools {

/// The exit status after a wrong command line.
inline constexpr int usage_status = 2;

/// Its text names the flag and the value, and says what to give instead.
class BadArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// Throws BadArgument, as those below do.
[[noreturn]] void refuse(const std::string& flag, const std::string& text, const std::string& why);

/// Nothing unless all of `text` is one decimal number that fits.
template <class Number>
std::optional<Number> to_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return number;
}

int to_integer(const std::string& flag, const std::string& text, int low, int high);
/// Seconds, or a number with one of the units ms, s, m, min and h. `low` is in seconds.
std::chrono::nanoseconds to_duration(const std::string& flag, const std::string& text,
                                     const std::string& low);
/// Bytes, or a whole number of KiB, MiB or GiB.
std::size_t to_bytes(const std::string& flag, const std::string& text);
/// A host without a port, which is for `port_flag`. The library checks the rest.
std::string to_host(const std::string& flag, const std::string& text, const std::string& port_flag);

}  // namespace manyworld::tools
