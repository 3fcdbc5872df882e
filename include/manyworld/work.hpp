// Work: the handle of one operation.
#pragma once

#include <memory>
#include <type_traits>
#include <utility>

#include "manyworld/result.hpp"

namespace manyworld {

namespace detail {

class Callback {
 public:
  virtual ~Callback() = default;
  virtual void run() = 0;
};

template <class F>
class CallbackOf final : public Callback {
 public:
  explicit CallbackOf(F function) : function_(std::move(function)) {}
  void run() override { function_(); }

 private:
  F function_;
};

/// The side of an operation that Work sees.
template <class T>
class Source {
 public:
  virtual bool wait_for(Duration timeout) noexcept = 0;
  virtual void cancel() noexcept = 0;
  /// Reserves the result for the caller. True only once.
  virtual bool claim() noexcept = 0;
  /// Moves the claimed result out of an operation that has ended.
  virtual Result<T> take() = 0;
  /// Reserves the place of the one callback. True only once.
  virtual bool claim_callback() noexcept = 0;
  /// Keeps the operation alive until `callback` has run.
  virtual void on_done(std::unique_ptr<Callback> callback) = 0;
  virtual void release(bool detached) noexcept = 0;

 protected:
  ~Source() = default;
};

MANYWORLD_API Error result_taken_error();

}  // namespace detail

/// An operation ends exactly once, whether or not anybody waits for it, and after that the library
/// does not touch its buffers. Its result can be taken once, by `wait` or by `on_done`.
///
/// Dropping a Work withdraws a receive that has not ended, even after its match. Its message, and
/// that of an untaken `recv` or `recv_any`, goes back to its place in the queue. Dropping a send
/// detaches it. Either way the buffers are free when the drop returns, which can take a copy, or
/// wait for a transfer that Gloo or a GPU has begun.
template <class T>
class [[nodiscard]] Work {
 public:
  Work() = default;
  explicit Work(detail::Source<T>* source) noexcept : source_(source) {}
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  Work(Work&& other) noexcept : source_(std::exchange(other.source_, nullptr)) {}
  Work& operator=(Work&& other) noexcept {
    if (this != &other) {
      release(false);
      source_ = std::exchange(other.source_, nullptr);
    }
    return *this;
  }
  ~Work() { release(false); }

  /// Blocks until the operation ends and takes its result. A second take is `invalid_argument`.
  Result<T> wait() {
    if (source_ == nullptr || !source_->claim()) return detail::result_taken_error();
    source_->wait_for(Duration::max());
    return source_->take();
  }

  /// Blocks for at most `timeout` and says whether the operation has ended. It neither takes the
  /// result nor cancels anything.
  [[nodiscard]] bool wait_for(Duration timeout) const noexcept {
    return source_ == nullptr || source_->wait_for(timeout);
  }
  [[nodiscard]] bool done() const noexcept { return wait_for(Duration::zero()); }

  /// Before the match, this ends the operation with `cancelled` and leaves no trace. After it, the
  /// operation ends with its real result. Safe while another thread waits.
  void cancel() const noexcept {
    if (source_ != nullptr) source_->cancel();
  }

  /// Hands the result to `callback(Result<T>)` on the world's serial callback queue, never inside
  /// this call. The callback may block and call the API. The Work may then be dropped without
  /// effect, or kept for `cancel`. Throws Exception if the result was already taken.
  template <class F>
  void on_done(F&& callback) {
    auto pass = [source = source_, function = std::forward<F>(callback)]() mutable {
      function(source->take());
    };
    set_callback(std::move(pass), true);
  }

  /// Runs `callback()` as `on_done` would, but leaves the result here for `wait`, and dropping the
  /// Work acts as usual. An event loop can thus take the result on its own thread, or not at all.
  /// An operation has room for one callback, from this or from `on_done`.
  template <class F>
  void on_ready(F&& callback) {
    set_callback(std::forward<F>(callback), false);
  }

  /// Lets the operation run and throws its result away. A detached send that fails is counted and
  /// logged, and ends its session, so that the receiver cannot miss the gap.
  void detach() noexcept { release(true); }

  /// False after `detach`, after a move, and when default-constructed.
  [[nodiscard]] bool valid() const noexcept { return source_ != nullptr; }

 private:
  template <class F>
  void set_callback(F&& function, bool takes_result) {
    auto callback =
        std::make_unique<detail::CallbackOf<std::decay_t<F>>>(std::forward<F>(function));
    if (source_ == nullptr || !source_->claim_callback() || (takes_result && !source_->claim())) {
      throw Exception(detail::result_taken_error());
    }
    source_->on_done(std::move(callback));
  }

  void release(bool detached) noexcept {
    if (source_ != nullptr) std::exchange(source_, nullptr)->release(detached);
  }

  detail::Source<T>* source_ = nullptr;
};

}  // namespace manyworld
