// Python's Work: waiting without the GIL, a result that can be read again, and callbacks.
#include "work.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "convert.hpp"
#include "module.hpp"

namespace manyworld::python {
namespace {

/// How long Ctrl-C can go unnoticed.
constexpr Duration signal_interval = std::chrono::milliseconds(25);

/// The GIL guards it.
class PythonWork {
 public:
  PythonWork(std::shared_ptr<AnyWork> work, LateCancel late)
      : work_(std::move(work)), late_(late) {}

  bool wait_for(Duration timeout) const {
    if (has_result() || work_->wait_for(Duration::zero())) return true;
    if (timeout == Duration::zero()) return false;
    // A copy, since another thread may give the operation up meanwhile.
    const std::shared_ptr<AnyWork> work = work_;
    return wait_interruptibly([&work](Duration slice) { return work->wait_for(slice); }, timeout);
  }

  nb::object wait() {
    wait_for(Duration::max());
    if (!has_result()) {
      try {
        value_ = work_->take();
      } catch (const Exception& failure) {
        error_ = std::make_unique<Error>(failure.error());
      }
      work_.reset();
    }
    // A new exception each time: a stored one's traceback would keep this object alive.
    if (error_) throw Exception(*error_);
    return value_;
  }

  void cancel() const {
    if (!has_result()) work_->cancel();
  }

  void detach() {
    if (has_result()) return;
    if (work_.use_count() > 1) raise(PyExc_RuntimeError, "another thread is waiting for this work");
    // The error is set first, since other threads may run while it is being detached.
    const std::shared_ptr<AnyWork> work = work_;
    set_error(Errc::invalid_argument, "the work was detached");
    work->detach();
  }

  /// For an `await` that was cancelled. False means that its result must still be awaited.
  bool give_up() {
    if (has_result()) return true;
    work_->cancel();
    if (late_ == LateCancel::drop)
      set_error(Errc::cancelled, "the task that awaited it was cancelled");
    return late_ != LateCancel::finish;
  }

  static void add_done_callback(nb::pointer_and_handle<PythonWork> self, nb::handle callback) {
    if (PyCallable_Check(callback.ptr()) == 0) wrong_type("callback", "callable", callback);
    PythonWork& work = *self.p;
    const bool first = work.callbacks_.empty();
    if (work.called_back_ || (first && work.has_result())) {
      notify_program(callback, nb::make_tuple(self.h));
      return;
    }
    work.callbacks_.push_back(nb::borrow(callback));
    if (!first) return;
    work.work_->on_ready([&work, owner = share(self.h)]() mutable {
      with_gil([&] {
        work.called_back_ = true;
        for (const nb::object& each : std::exchange(work.callbacks_, {})) {
          notify_program(each, nb::make_tuple(nb::handle(owner.get())));
        }
        owner.reset();
      });
    });
  }

  /// Calls `wake()`, which must not block, without waiting for the program's callbacks. It does not
  /// keep this object alive.
  void add_wake_up(nb::handle wake) {
    if (wake_ups_.is_valid() && wake_ups_.size() != 0) return wake_ups_.append(wake);
    if (wake_ups_.is_valid() || has_result()) return notify_program(wake, nb::tuple());
    wake_ups_ = nb::list();
    wake_ups_.append(wake);
    work_->wake_on_ready([shared = share(wake_ups_)]() mutable {
      with_gil([&] {
        auto waiting = nb::borrow<nb::list>(shared.get());
        const nb::tuple due(waiting);
        waiting.clear();
        for (const nb::handle each : due) notify_program(each, nb::tuple());
        shared.reset();
      });
    });
  }

 private:
  [[nodiscard]] bool has_result() const { return work_ == nullptr; }
  void set_error(Errc code, const char* cause) {
    error_ = std::make_unique<Error>(Error{.code = code, .cause = cause});
    work_.reset();
  }

  /// Null once `value_` or `error_` is set.
  std::shared_ptr<AnyWork> work_;
  nb::object value_;
  std::unique_ptr<Error> error_;
  std::vector<nb::object> callbacks_;
  /// Null before the first, and empty once they have been called.
  nb::list wake_ups_ = nb::steal<nb::list>(nb::handle());
  LateCancel late_;
  bool called_back_ = false;
};

}  // namespace

nb::object wrap_work(std::shared_ptr<AnyWork> work, LateCancel late) {
  return nb::cast(PythonWork(std::move(work), late), nb::rv_policy::move);
}

bool wait_interruptibly(const std::function<bool(Duration)>& ended, Duration timeout) {
  for (Duration slice = signal_interval;;) {
    slice = std::min(slice, timeout);
    if (without_gil([&] { return ended(slice); })) return true;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (slice == timeout) return false;
    if (timeout != Duration::max()) timeout -= slice;
    // Python runs signal handlers only on the main thread, so the others need not wake up.
    if (syscall(SYS_gettid) != getpid()) slice = timeout;
  }
}

void bind_work(nb::module_& module) {
  nb::class_<PythonWork>(module, "Work", nb::is_generic(), nb::is_weak_referenceable())
      .def("wait", &PythonWork::wait)
      .def(
          "wait_for",
          [](const PythonWork& self, nb::handle timeout) {
            return self.wait_for(duration_from(timeout, "timeout"));
          },
          required("timeout"))
      .def("done", [](const PythonWork& self) { return self.wait_for(Duration::zero()); })
      .def("cancel", &PythonWork::cancel)
      .def("detach", &PythonWork::detach)
      .def("add_done_callback", &PythonWork::add_done_callback, required("callback"))
      .def("_add_wake_up", &PythonWork::add_wake_up, nb::arg("wake"))
      .def("_give_up", &PythonWork::give_up)
      .def(
          "send",
          [](nb::handle_t<PythonWork> self, nb::handle /*value*/) {
            return call(from_package("_awaiting", "step_task"), self, nb::none());
          },
          nb::arg("value").none())
      .def(
          "throw",
          [](nb::handle_t<PythonWork> self, nb::handle error) {
            return call(from_package("_awaiting", "step_task"), self, error);
          },
          nb::arg("error"))
      .def("close", &PythonWork::cancel)
      .def("__await__", [](nb::handle_t<PythonWork> self) {
        return call(from_package("_awaiting", "await_work"), self);
      });
}

}  // namespace manyworld::python
