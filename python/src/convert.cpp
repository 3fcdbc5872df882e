// Plain values and errors, between Python and C++. A bad argument raises an error that names it.
#include "convert.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace manyworld::python {
namespace {

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object index_from(nb::handle value, const char* name) {
  PyObject* index = PyBool_Check(value.ptr()) ? nullptr : PyNumber_Index(value.ptr());
  if (index == nullptr) {
    PyErr_Clear();
    wrong_type(name, "an int", value);
  }
  return nb::steal(index);
}

[[noreturn]] void out_of_range(const char* name, const std::string& range, nb::handle value) {
  PyErr_Clear();
  raise(PyExc_ValueError,
        std::string(name) + " must be from " + range + ", not " + nb::repr(value).c_str());
}

}  // namespace

nb::object from_package(const char* module, const char* name) {
  const nb::str full((std::string("manyworld.") + module).c_str());
  const nb::object loaded = nb::steal(PyImport_GetModule(full.ptr()));
  if (loaded.is_valid()) return loaded.attr(name);
  return call(nb::module_::import_("importlib").attr("import_module"), full).attr(name);
}

void raise(PyObject* type, std::string_view text) {
  PyErr_SetObject(type, to_python(text).ptr());
  throw nb::python_error();
}

void wrong_type(std::string_view name, std::string_view wanted, nb::handle value) {
  raise(PyExc_TypeError,
        std::string(name) + " must be " + std::string(wanted) + ", not " + type_name_of(value));
}

std::int64_t signed_from(nb::handle value, const char* name, std::int64_t low, std::int64_t high) {
  int overflow = 0;
  const std::int64_t number =
      PyLong_AsLongLongAndOverflow(index_from(value, name).ptr(), &overflow);
  if (overflow != 0 || number < low || number > high) {
    out_of_range(name, std::to_string(low) + " to " + std::to_string(high), value);
  }
  return number;
}

std::uint64_t unsigned_from(nb::handle value, const char* name) {
  const std::uint64_t number = PyLong_AsUnsignedLongLong(index_from(value, name).ptr());
  if (number == std::numeric_limits<std::uint64_t>::max() && PyErr_Occurred() != nullptr) {
    out_of_range(name, "0 to 2**64 - 1", value);
  }
  return number;
}

bool bool_from(nb::handle value, const char* name) {
  if (!PyBool_Check(value.ptr())) wrong_type(name, "True or False", value);
  return value.ptr() == Py_True;
}

Duration duration_from(nb::handle value, const char* name) {
  double seconds = PyFloat_AsDouble(value.ptr());
  if (seconds == -1.0 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    if (!nb::hasattr(value, "total_seconds")) wrong_type(name, "seconds or a timedelta", value);
    seconds = nb::cast<double>(value.attr("total_seconds")());
  }
  if (std::isnan(seconds)) raise(PyExc_ValueError, std::string(name) + " must not be NaN");
  // A deadline that has just passed gives a negative timeout.
  const std::chrono::duration<double> given(std::max(seconds, 0.0));
  return given < Duration::max() / 2 ? std::chrono::round<Duration>(given) : Duration::max();
}

std::optional<Duration> timeout_from(nb::handle value, const char* name) {
  if (value.is_none()) return std::nullopt;
  return duration_from(value, name);
}

std::string string_from(nb::handle value, const char* name) {
  if (!PyUnicode_Check(value.ptr())) wrong_type(name, "a str", value);
  return bytes_from(checked(PyUnicode_AsEncodedString(value.ptr(), "utf-8", "surrogateescape")),
                    name);
}

std::string path_from(nb::handle value, const char* name) {
  PyObject* path = PyOS_FSPath(value.ptr());
  if (path == nullptr) {
    PyErr_Clear();
    wrong_type(name, "a str or a path", value);
  }
  return bytes_from(nb::steal(path), name);
}

std::string bytes_from(nb::handle value, const char* name) {
  if (PyUnicode_Check(value.ptr())) return string_from(value, name);
  if (PyObject_CheckBuffer(value.ptr()) == 0) wrong_type(name, "bytes or a str", value);
  const auto bytes = nb::borrow<nb::bytes>(checked(PyBytes_FromObject(value.ptr())));
  return {bytes.c_str(), bytes.size()};
}

Device device_from(nb::handle value, const char* name) {
  if (!PyUnicode_Check(value.ptr()) && !nb::hasattr(value, "type")) {
    wrong_type(name, "a str or a torch.device", value);
  }
  const std::string text = string_from(nb::str(value), name);
  if (text == "cpu" || text == "cpu:0") return {};
  if (text == "cuda") return cuda(nb::cast<int>(call(from_package("_tensors", "current_gpu"))));
  constexpr std::string_view prefix = "cuda:";
  if (text.starts_with(prefix)) {
    int index = -1;
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data() + prefix.size(), end, index).ptr == end && index >= 0) {
      return cuda(index);
    }
  }
  raise(PyExc_ValueError,
        std::string(name) + " must be 'cpu', 'cuda' or 'cuda:N', not " + quoted(text));
}

nb::str to_python(std::string_view text) {
  return nb::borrow<nb::str>(checked(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "surrogateescape")));
}

nb::object to_python(Duration duration) {
  return nb::float_(std::chrono::duration<double>(duration).count());
}

nb::object to_python(const Error& error) {
  return call(from_package("errors", "_make"), to_python(to_string(error.code)),
              to_python(error.message()), to_python(error.world),
              error.rank >= 0 ? nb::cast(error.rank) : nb::none(), to_python(error.cause),
              handle_or_none(error.peer));
}

std::string quoted(std::string_view text) { return nb::repr(to_python(text)).c_str(); }

}  // namespace manyworld::python
