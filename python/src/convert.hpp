// Plain values and errors, between Python and C++. A bad argument raises an error that names it.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "gil.hpp"
#include "manyworld/dtype.hpp"
#include "manyworld/error.hpp"

namespace manyworld::python {

/// An attribute of one of the package's Python modules, such as ("_types", "Event").
nb::object from_package(const char* module, const char* name);

/// Raises an exception of a built-in class, such as PyExc_ValueError.
[[noreturn]] void raise(PyObject* type, std::string_view text);
/// Raises TypeError: `NAME must be WANTED, not TYPE`.
[[noreturn]] void wrong_type(std::string_view name, std::string_view wanted, nb::handle value);

std::int64_t signed_from(nb::handle value, const char* name, std::int64_t low, std::int64_t high);
std::uint64_t unsigned_from(nb::handle value, const char* name);
inline int int_from(nb::handle value, const char* name) {
  using Limits = std::numeric_limits<int>;
  return static_cast<int>(signed_from(value, name, Limits::min(), Limits::max()));
}
bool bool_from(nb::handle value, const char* name);
/// Seconds or a timedelta.
Duration duration_from(nb::handle value, const char* name);
/// The same, or None.
std::optional<Duration> timeout_from(nb::handle value, const char* name = "timeout");
std::string string_from(nb::handle value, const char* name);
/// The same, or None.
inline std::string string_or_empty(nb::handle value, const char* name) {
  return value.is_none() ? std::string() : string_from(value, name);
}
/// A str or a path.
std::string path_from(nb::handle value, const char* name);
/// A str as UTF-8, or anything with a buffer.
std::string bytes_from(nb::handle value, const char* name);
Device device_from(nb::handle value, const char* name);

/// Bytes that are not UTF-8 become surrogates, which `string_from` turns back into them.
nb::str to_python(std::string_view text);
/// Seconds.
nb::object to_python(Duration duration);
/// The exception, not raised. To raise it, throw Exception.
nb::object to_python(const Error& error);
/// A World, Peer or Inbox, or None for an empty one.
template <class T>
nb::object handle_or_none(const T& handle) {
  return handle ? nb::cast(handle, nb::rv_policy::copy) : nb::none();
}

/// As Python writes the str, with quotes and escapes.
std::string quoted(std::string_view text);

}  // namespace manyworld::python
