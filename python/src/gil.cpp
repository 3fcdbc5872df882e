// Giving up the GIL, and taking it on the library's threads, safely up to the interpreter's exit.
#include "gil.hpp"

#include <cxxabi.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>

namespace manyworld::python {
namespace {

std::atomic<bool> shut_out{false};
/// Threads that have found the interpreter alive and do not have the GIL yet.
std::atomic<int> entering{0};

/// Before 3.14, Python ends a thread that wants the GIL during its exit with pthread_exit, and
/// unwinding C++ frames that way aborts the process. Such a thread sleeps here until the end.
template <class F>
auto or_stop_here(F&& function) {
  try {
    return std::forward<F>(function)();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

class HeldGil {
 public:
  HeldGil() : state_(PyGILState_Ensure()) {}
  HeldGil(const HeldGil&) = delete;
  HeldGil& operator=(const HeldGil&) = delete;
  ~HeldGil() {
    or_stop_here([&] { PyGILState_Release(state_); });
  }

 private:
  PyGILState_STATE state_;
};

}  // namespace

WithoutGil::~WithoutGil() {
  if (state_ != nullptr) or_stop_here([&] { PyEval_RestoreThread(state_); });
}

std::string type_name_of(nb::handle object) {
  const auto name = nb::steal<nb::str>(PyType_GetName(Py_TYPE(object.ptr())));
  if (!name.is_valid()) throw nb::python_error();
  return name.c_str();
}

std::string describe(nb::handle exception) {
  std::string type = type_name_of(exception);
  // Its `__str__` may raise, and its text may hold surrogates, as a file's name can.
  const nb::object text = nb::steal(PyObject_Str(exception.ptr()));
  const nb::object bytes =
      nb::steal(text.is_valid() ? PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace")
                                : nullptr);
  if (bytes.is_valid()) return type + ": " + PyBytes_AsString(bytes.ptr());
  PyErr_Clear();
  return type;
}

bool with_gil(const std::function<void()>& function) {
  ++entering;
  if (shut_out) {
    --entering;
    return false;
  }
  const HeldGil held;
  --entering;
  try {
    or_stop_here(function);
  } catch (const nb::python_error& error) {
    throw std::runtime_error(describe(error.value()));
  }
  return true;
}

nb::object call_program(nb::handle callable, const nb::tuple& arguments, nb::handle keywords) {
  PyObject* result =
      or_stop_here([&] { return PyObject_Call(callable.ptr(), arguments.ptr(), keywords.ptr()); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

void notify_program(nb::handle callable, const nb::tuple& arguments) {
  try {
    call_program(callable, arguments);
  } catch (const nb::python_error& error) {
    call(nb::module_::import_("manyworld.errors").attr("_report"), error.value());
  }
}

SharedObject share(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) { with_gil([held] { Py_DECREF(held); }); }};
}

void shut_out_threads() {
  shut_out = true;
  const WithoutGil released;
  while (entering != 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

void forget_threads() noexcept { entering = 0; }

}  // namespace manyworld::python
