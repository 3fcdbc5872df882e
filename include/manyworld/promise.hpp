// Promise: the other end of a Work, for layers that add operations of their own.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "manyworld/message.hpp"
#include "manyworld/work.hpp"

namespace manyworld {

namespace detail {
struct CallbackQueueImpl;
template <class T>
class PromisedOperation;
}  // namespace detail

/// Runs jobs one at a time and in order, on a worker thread that has signals blocked. A job may
/// block, and what it throws is ignored. Copies are the same queue.
class MANYWORLD_API CallbackQueue {
 public:
  CallbackQueue();

  void post(std::function<void()> job) const;
  /// Waits for at most `timeout` until no job is left. A job that calls this does not wait.
  void flush(Duration timeout) const;

 private:
  template <class T>
  friend class detail::PromisedOperation;

  std::shared_ptr<detail::CallbackQueueImpl> impl_;
};

/// The functions are optional. They run on the thread that uses the Work, must not throw, and may
/// race with `Promise::set`.
struct PromiseOptions {
  /// The Work was cancelled, or with `cancel_on_drop` dropped without `detach`. It is up to this to
  /// end the operation.
  std::function<void()> on_cancel{};
  /// A thread is about to wait for at most `timeout`. This may use that time to do the operation's
  /// I/O, which spares a hand-off between threads.
  std::function<void(Duration timeout)> on_wait{};
  /// A thread now sleeps on the Work, or it has a callback, so another thread must end it.
  std::function<void()> on_attend{};
  /// Where the Work's callback runs. Unset means on any worker.
  std::optional<CallbackQueue> callbacks{};
  /// False lets the operation go on when its Work is dropped, as a send does.
  bool cancel_on_drop = true;
  /// The operation has failed, and its Work was dropped or detached with the error unread. This
  /// runs once, on the thread that does the later of the two, which may be inside `Promise::set`.
  std::function<void(const Error&)> on_unread_error{};
};

/// T is `void` or `Message`. A Promise that is dropped before `set` fails its Work with `closed`.
template <class T>
class MANYWORLD_API Promise {
 public:
  explicit Promise(PromiseOptions options = PromiseOptions());
  Promise(Promise&& other) noexcept;
  Promise& operator=(Promise other) noexcept;
  ~Promise();

  /// The first call gives the Work, and later ones an empty Work.
  Work<T> work();
  /// Ends the operation, and says whether this call was the one to do it. It is thread-safe, and
  /// runs no callback itself.
  bool set(Result<T> result) const;
  /// Whether the Work was dropped or detached with its result untaken, so that nobody will see it.
  [[nodiscard]] bool dropped() const noexcept;

 private:
  detail::PromisedOperation<T>* operation_;
};

extern template class Promise<void>;
extern template class Promise<Message>;

}  // namespace manyworld
