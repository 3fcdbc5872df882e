// Converts and checks numbers, durations, sizes and addresses.
#include "text/arguments.hpp"

#include <algorithm>
#include <cstdint>
#include <map>

#include "core/text.hpp"

namespace manyworld::tools {

void refuse(const std::string& flag, const std::string& text, const std::string& why) {
  throw BadArgument(flag + " " + detail::quoted(text) + ": " + why);
}

int to_integer(const std::string& flag, const std::string& text, int low, int high) {
  const std::optional<int> number = to_number<int>(detail::trimmed(text));
  if (!number || *number < low || *number > high) {
    refuse(flag, text,
           detail::cat(number ? "out of range: " : "", "give a whole number from ", low, " to ",
                       high));
  }
  return *number;
}

std::chrono::nanoseconds to_duration(const std::string& flag, const std::string& text,
                                     const std::string& low) {
  const std::map<std::string, double> units{{"", 1},   {"ms", 1e-3}, {"s", 1},
                                            {"m", 60}, {"min", 60},  {"h", 3600}};
  const std::size_t digits = text.find_last_of("0123456789.") + 1;
  const std::optional<double> count = to_number<double>(detail::trimmed(text.substr(0, digits)));
  const auto unit = units.find(detail::lowercase(detail::trimmed(text.substr(digits))));
  const double seconds = count && unit != units.end() ? *count * unit->second : -1;
  if (!(seconds >= to_number<double>(low) && seconds <= 1e8)) {
    refuse(flag, text,
           "give a number of seconds from " + low + " to 1e8, or a time such as 500ms, 2m or 1.5h");
  }
  return std::chrono::round<std::chrono::nanoseconds>(std::chrono::duration<double>(seconds));
}

std::size_t to_bytes(const std::string& flag, const std::string& text) {
  const std::map<std::string, unsigned> shifts{{"", 0}, {"KiB", 10}, {"MiB", 20}, {"GiB", 30}};
  constexpr std::uint64_t max_bytes = std::uint64_t{64} << 30U;
  const std::size_t digits = std::min(text.find_first_not_of("0123456789"), text.size());
  const std::uint64_t count = to_number<std::uint64_t>(text.substr(0, digits)).value_or(0);
  const auto unit = shifts.find(text.substr(digits));
  if (unit == shifts.end() || count == 0 || count > (max_bytes >> unit->second)) {
    refuse(flag, text, "give a size from 1 to 64GiB, such as 4096, 64KiB or 4MiB");
  }
  return count << unit->second;
}

std::string to_host(const std::string& flag, const std::string& text,
                    const std::string& port_flag) {
  std::string host(detail::trimmed(text));
  const bool has_only_digits = host.find_first_not_of("0123456789") == std::string::npos;
  if (has_only_digits || std::ranges::count(host, ':') == 1 ||
      host.find("]:") != std::string::npos || host.find('/') != std::string::npos) {
    refuse(flag, text, "give a host name or an IP address alone, and the port with " + port_flag);
  }
  return host;
}

}  // namespace manyworld::tools
