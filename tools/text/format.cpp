// Rounds numbers, quotes words and pads columns.
#include "text/format.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/text.hpp"

namespace manyworld::tools {
namespace {

using namespace std::chrono_literals;

std::string fixed(double number, int decimals) {
  std::array<char, 64> text{};
  return {text.data(),
          std::to_chars(text.begin(), text.end(), number, std::chars_format::fixed, decimals).ptr};
}

/// In UTF-8 characters.
std::size_t width_of(const std::string& cell) {
  return static_cast<std::size_t>(std::ranges::count_if(
      cell, [](char byte) { return (static_cast<unsigned char>(byte) & 0xc0U) != 0x80; }));
}

std::string shell_word(const std::string& word) {
  constexpr std::string_view plain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%";
  if (!word.empty() && word.find_first_not_of(plain) == std::string::npos) return word;
  // Control characters are shown as \xNN, which only the $'...' form reads back.
  const bool escapes = detail::printable(word) != word;
  std::string inside;
  for (const char byte : word) {
    if (escapes && (byte == '\\' || byte == '\'')) inside += '\\';
    inside += !escapes && byte == '\'' ? std::string("'\\''") : std::string(1, byte);
  }
  return (escapes ? "$'" : "'") + detail::printable(inside) + "'";
}

}  // namespace

std::string format_duration(std::chrono::nanoseconds duration) {
  const double seconds = std::chrono::duration<double>(duration).count();
  if (duration >= 1s) return fixed(seconds, 2) + " s";
  return fixed(seconds * 1000, duration < 10ms ? 1 : 0) + " ms";
}

std::string format_size(std::uint64_t bytes) {
  for (const auto& [shift, unit] :
       {std::pair{40U, " TiB"}, {30U, " GiB"}, {20U, " MiB"}, {10U, " KiB"}}) {
    const auto size = static_cast<double>(std::uint64_t{1} << shift);
    if (bytes >> shift != 0) return fixed(static_cast<double>(bytes) / size, 1) + unit;
  }
  return std::to_string(bytes) + " B";
}

std::string count_of(std::uint64_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

std::string format_command(const std::vector<std::string>& words) {
  std::string command;
  for (const std::string& word : words) command += (command.empty() ? "" : " ") + shell_word(word);
  return command;
}

std::vector<std::string> align_columns(const std::vector<Row>& rows,
                                       std::size_t first_number_column) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width_of(row[i]));
  }
  std::vector<std::string> lines;
  for (const Row& row : rows) {
    std::string& line = lines.emplace_back();
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - width_of(row[i]), ' ');
      line +=
          (i == 0 ? "" : "  ") + (i < first_number_column ? row[i] + padding : padding + row[i]);
    }
    line.erase(line.find_last_not_of(' ') + 1);
  }
  return lines;
}

}  // namespace manyworld::tools
