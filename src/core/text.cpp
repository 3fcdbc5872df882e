// Builds the text of errors and log lines.
#include "core/text.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

namespace manyworld::detail {
namespace {

char lower(char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; }

/// The length of the printable character that starts `text`, or 0.
std::size_t printable_length(std::string_view text) {
  const auto byte = [&](std::size_t i) { return static_cast<unsigned char>(text[i]); };
  if (byte(0) < 0x80) return byte(0) >= 0x20 && byte(0) != 0x7f ? 1 : 0;
  if (byte(0) < 0xc2 || byte(0) > 0xf4) return 0;
  std::size_t length = 2;
  if (byte(0) >= 0xe0) length = byte(0) >= 0xf0 ? 4 : 3;
  if (text.size() < length) return 0;
  for (std::size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xc0U) != 0x80) return 0;
  }
  const bool c1_control = byte(0) == 0xc2 && byte(1) < 0xa0;
  const bool overlong = (byte(0) == 0xe0 && byte(1) < 0xa0) || (byte(0) == 0xf0 && byte(1) < 0x90);
  const bool no_character =
      (byte(0) == 0xed && byte(1) >= 0xa0) || (byte(0) == 0xf4 && byte(1) >= 0x90);
  // U+2028 to U+202E and U+2066 to U+2069 break the line, or reverse what follows them.
  const bool layout = byte(0) == 0xe2 && ((byte(1) == 0x80 && byte(2) >= 0xa8 && byte(2) <= 0xae) ||
                                          (byte(1) == 0x81 && byte(2) >= 0xa6 && byte(2) <= 0xa9));
  return c1_control || overlong || no_character || layout ? 0 : length;
}

}  // namespace

void append(std::string& out, Duration duration) {
  const auto micros = std::chrono::duration_cast<std::chrono::microseconds>(duration).count();
  if (micros >= 1'000'000) {
    const auto tenths = (micros + 50'000) / 100'000;
    out += cat(tenths / 10, ".", tenths % 10, " s");
  } else {
    out += micros >= 1000 || micros == 0 ? cat(micros / 1000, " ms") : cat(micros, " us");
  }
}

void append(std::string& out, std::span<const std::int64_t> shape) {
  out += '[';
  for (std::size_t i = 0; i < shape.size(); ++i) out += cat(i == 0 ? "" : ", ", shape[i]);
  out += ']';
}

std::string printable(std::string_view text) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string out;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    if (length == 0) {
      const auto byte = static_cast<unsigned char>(text.front());
      out += {'\\', 'x', digits[byte >> 4U], digits[byte & 15U]};
    }
    out += text.substr(0, length);
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return out;
}

std::string Quoted::operator()(std::string_view text) const {
  constexpr std::size_t longest = 300;
  return cat("\"", printable(text.substr(0, longest)), text.size() > longest ? "...\"" : "\"");
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view space = " \t\r\n";
  const std::size_t first = text.find_first_not_of(space);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(space) - first + 1);
}

std::string lowercase(std::string_view text) {
  std::string out(text);
  std::transform(out.begin(), out.end(), out.begin(), lower);
  return out;
}

std::string errno_text(int number) {
  // Not std::error_category, which allocates without the memory reserve.
  std::array<char, 128> buffer{};
  std::string text = strerror_r(number, buffer.data(), buffer.size());
  if (!text.empty()) text[0] = lower(text[0]);
  return text;
}

Errc errno_code(int number, Errc fallback) {
  const bool exhausted = number == EMFILE || number == ENFILE || number == ENOMEM ||
                         number == ENOBUFS || number == EAGAIN || number == ENOSPC;
  return exhausted ? Errc::resource_exhausted : fallback;
}

void require_system(bool succeeded, std::string_view what) {
  if (succeeded) return;
  const int number = errno;
  // The last is for descriptors that are on their way through Unix sockets.
  if (number == EMFILE || number == ENFILE || number == ETOOMANYREFS) {
    throw OutOfDescriptors(cat(what, ": ", errno_text(number)));
  }
  throw_error(Errc::unavailable, what, ": ", errno_text(number));
}

bool matches_pattern(std::string_view pattern, std::string_view text) {
  std::size_t p = 0;
  std::size_t t = 0;
  std::size_t star = std::string_view::npos;
  std::size_t resume = 0;
  while (t < text.size()) {
    if (p < pattern.size() && pattern[p] == '*') {
      star = p++;
      resume = t;
    } else if (p < pattern.size() && (pattern[p] == '?' || pattern[p] == text[t])) {
      ++p;
      ++t;
    } else if (star != std::string_view::npos) {
      p = star + 1;
      t = ++resume;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', p) == std::string_view::npos;
}

}  // namespace manyworld::detail
