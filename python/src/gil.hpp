// Giving up the GIL, and taking it on the library's threads, safely up to the interpreter's exit.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>

namespace manyworld::python {

namespace nb = nanobind;

/// Releases the GIL while it lives. Unlike nanobind's, it is safe in a daemon thread at exit.
class WithoutGil {
 public:
  explicit WithoutGil(bool release = true) : state_(release ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_;
};

template <class F>
auto without_gil(F&& function, bool release = true) {
  const WithoutGil released(release);
  return std::forward<F>(function)();
}

std::string type_name_of(nb::handle object);
/// An exception's type and text, as in "ValueError: too long".
std::string describe(nb::handle exception);

/// Runs `function` with the GIL, on any thread. Once the interpreter is exiting it returns false
/// and runs nothing. A Python exception leaves it as a std::runtime_error with its type and text.
bool with_gil(const std::function<void()>& function);

/// Calls the program's own code, with the GIL held. Use it for whatever could still be running when
/// the interpreter exits, which then stops this thread here and does not abort the process.
nb::object call_program(nb::handle callable, const nb::tuple& arguments, nb::handle keywords = {});

template <class... Arguments>
nb::object call(nb::handle callable, Arguments&&... arguments) {
  return call_program(callable, nb::make_tuple(std::forward<Arguments>(arguments)...));
}

/// As `call_program`, but an exception is logged to `logging`, since there is nobody to catch it.
void notify_program(nb::handle callable, const nb::tuple& arguments);

/// A reference that any thread may copy and drop without the GIL.
using SharedObject = std::shared_ptr<PyObject>;
SharedObject share(nb::handle object);

/// From now on `with_gil` runs nothing.
void shut_out_threads();
/// In a forked child, which has none of the threads that were waiting for the GIL.
void forget_threads() noexcept;

}  // namespace manyworld::python
