// Turns a Work<T> into Python's one Work class.
#pragma once

#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#include "gil.hpp"
#include "manyworld/detail/wake_up.hpp"
#include "manyworld/work.hpp"

namespace manyworld::python {

/// A Work without its result's type.
class AnyWork {
 public:
  virtual ~AnyWork() = default;
  [[nodiscard]] virtual bool wait_for(Duration timeout) const = 0;
  virtual void cancel() const = 0;
  virtual void detach() = 0;
  virtual void on_ready(std::function<void()> callback) = 0;
  virtual void wake_on_ready(std::function<void()> wake_up) = 0;
  /// The result of the ended operation, with the GIL held. Throws Exception for its error.
  virtual nb::object take() = 0;
};

template <class T>
class TypedWork final : public AnyWork {
 public:
  TypedWork(Work<T> work, bool slow_to_drop)
      : work_(std::move(work)), slow_to_drop_(slow_to_drop) {}
  TypedWork(const TypedWork&) = delete;
  TypedWork& operator=(const TypedWork&) = delete;
  ~TypedWork() override {
    const WithoutGil released(slow_to_drop_);
    work_ = {};
  }

  [[nodiscard]] bool wait_for(Duration timeout) const override { return work_.wait_for(timeout); }
  void cancel() const override { work_.cancel(); }
  void detach() override {
    const WithoutGil released(std::exchange(slow_to_drop_, false));
    work_.detach();
  }
  void on_ready(std::function<void()> callback) override { work_.on_ready(std::move(callback)); }
  void wake_on_ready(std::function<void()> wake_up) override {
    detail::wake_on_ready(work_, std::move(wake_up));
  }
  nb::object take() override {
    slow_to_drop_ = false;
    if constexpr (std::is_void_v<T>) {
      work_.wait().value();
      return nb::none();
    } else {
      return nb::cast(work_.wait().value(), nb::rv_policy::move);
    }
  }

 private:
  Work<T> work_;
  /// Dropping it unfinished can copy much memory, or wait for a transfer.
  bool slow_to_drop_;
};

/// What an `await` that is cancelled does with an operation that it was too late to cancel.
enum class LateCancel {
  keep,    ///< Lets it run on.
  drop,    ///< Drops it, which puts a received message back.
  finish,  ///< Waits for its result, since a message in the caller's buffers cannot go back.
};

nb::object wrap_work(std::shared_ptr<AnyWork> work, LateCancel late);

/// T is void or a class that has been bound, such as Message.
template <class T>
nb::object to_python(Work<T> work,
                     LateCancel late = std::is_void_v<T> ? LateCancel::keep : LateCancel::drop,
                     bool slow_to_drop = false) {
  return wrap_work(std::make_shared<TypedWork<T>>(std::move(work), slow_to_drop), late);
}

/// Blocks without the GIL until `ended(slice)` is true or `timeout` has passed, and says which.
/// On the main thread it runs signal handlers meanwhile, so Ctrl-C raises from it.
bool wait_interruptibly(const std::function<bool(Duration)>& ended,
                        Duration timeout = Duration::max());

}  // namespace manyworld::python
