// Builds the text of errors and log lines.
#pragma once

#include <concepts>
#include <span>
#include <string>
#include <string_view>

#include "manyworld/error.hpp"

namespace manyworld::detail {

inline void append(std::string& out, std::string_view text) { out += text; }
template <std::integral T>
void append(std::string& out, T number) {
  out += std::to_string(number);
}
/// "2.0 s" or "150 ms".
void append(std::string& out, Duration duration);
/// "[2, 3]".
void append(std::string& out, std::span<const std::int64_t> shape);

template <class... Parts>
std::string cat(const Parts&... parts) {
  std::string out;
  (append(out, parts), ...);
  return out;
}

/// `text` with control characters and invalid UTF-8 escaped, so that it stays one harmless line.
std::string printable(std::string_view text);
/// The same in double quotes, cut short if it is long. It is an object, since a function would lose
/// to std::quoted wherever that happens to be declared.
struct Quoted {
  std::string operator()(std::string_view text) const;
};
inline constexpr Quoted quoted;

/// Without the white space around it.
std::string_view trimmed(std::string_view text);
std::string lowercase(std::string_view text);

/// strerror's text, starting in lower case.
std::string errno_text(int number);
/// `resource_exhausted` for a lack of memory or descriptors, and otherwise `fallback`.
Errc errno_code(int number, Errc fallback);

/// `*` matches any run of characters and `?` any one.
bool matches_pattern(std::string_view pattern, std::string_view text);

template <class... Parts>
[[noreturn]] void throw_error(Errc code, const Parts&... parts) {
  throw Exception(Error{.code = code, .cause = cat(parts...)});
}

/// A failure that says nothing about what was tried, which may work a moment later.
class OutOfDescriptors : public Exception {
 public:
  explicit OutOfDescriptors(std::string cause)
      : Exception(Error{.code = Errc::resource_exhausted, .cause = std::move(cause)}) {}
};

/// Throws with `what` and errno's text, unless a system call has `succeeded`: OutOfDescriptors if
/// that is the cause, and otherwise `unavailable`.
void require_system(bool succeeded, std::string_view what);

}  // namespace manyworld::detail
