// The state behind a Work: it ends once, and wakes whoever waits or asked to be called.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>
#include <variant>

#include "core/process.hpp"
#include "core/time.hpp"
#include "core/workers.hpp"
#include "manyworld/work.hpp"

namespace manyworld::detail {

/// What a waiting thread learns from doing the operation's I/O itself.
enum class Poll {
  idle,
  progressed,
  pointless,  ///< Only another thread can end the operation, so spinning would just delay it.
};

class Operation {
 public:
  Operation() = default;
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  void add_reference() noexcept { references_.fetch_add(1, std::memory_order_relaxed); }
  /// The same, before any other thread can know of the operation.
  void add_reference_unshared() noexcept {
    references_.store(references_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }
  void drop_reference() noexcept {
    // The last holder has nobody to race with, and can spare the locked instruction.
    if (references_.load(std::memory_order_acquire) == 1 ||
        references_.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      delete this;
    }
  }

  [[nodiscard]] bool ended() const noexcept {
    return (state_.load(std::memory_order_acquire) & ended_bit) != 0;
  }

  /// Has the thread that sleeps on it go back to polling, after which it may `mark_sleeping` again.
  /// False if no thread is willing.
  bool wake_to_poll();

 protected:
  friend class Outbox;

  /// Does a bounded amount of the operation's I/O on the waiting thread.
  virtual Poll poll() { return Poll::pointless; }
  /// How long to go on polling an idle link, whatever this thread's recent waits say.
  [[nodiscard]] virtual Duration least_spin() const { return {}; }
  /// Somebody now sleeps on the operation or has a callback: the control thread must do its I/O.
  virtual void mark_sleeping() {}
  virtual void request_cancel() {}
  /// The Work is gone, and the result will never be taken. The operation may have ended.
  virtual void abandon(bool /*detached*/) {}
  /// Where the callback of the ended operation runs; null means on any worker.
  [[nodiscard]] virtual SerialQueue* callback_queue() const { return nullptr; }

  /// Call it once, after storing the result.
  void publish();
  /// The same, before any other thread can know of the operation.
  void publish_unshared() noexcept { state_.store(ended_bit, std::memory_order_relaxed); }
  bool await(Duration timeout);
  /// Whether the callback that this thread is setting is a wake-up.
  static bool setting_wake_up() noexcept;
  void call_when_ended(std::unique_ptr<Callback> callback);
  [[nodiscard]] bool inherited() const noexcept { return origin_.inherited(); }

 private:
  static constexpr std::uint32_t ended_bit = 1;
  static constexpr std::uint32_t sleeper_bit = 2;
  static constexpr std::uint32_t callback_bit = 4;
  static constexpr std::uint32_t wakeable_bit = 8;
  static constexpr std::uint32_t wake_up_bit = 16;

  /// What one call of `spin` achieved.
  struct SpinResult {
    Poll last = Poll::idle;
    /// The time spent in polls that moved something.
    Duration worked{};
  };
  SpinResult spin(TimePoint start, TimePoint deadline);
  /// Returns whether the operation has ended.
  bool sleep(TimePoint deadline, bool wakeable);
  void schedule_callback();
  void schedule_wake_up();

  std::atomic<std::uint32_t> references_{1};
  std::atomic<std::uint32_t> state_{0};
  OriginProcess origin_;
  std::unique_ptr<Callback> callback_;
  std::unique_ptr<Callback> wake_up_;
  Operation* next_in_outbox_ = nullptr;
};

/// A counted reference to an operation.
template <class T>
class Ref {
 public:
  Ref() = default;
  explicit Ref(T& operation) noexcept : operation_(&operation) { operation.add_reference(); }
  Ref(const Ref& other) noexcept : operation_(other.operation_) {
    if (operation_ != nullptr) operation_->add_reference();
  }
  Ref(Ref&& other) noexcept : operation_(std::exchange(other.operation_, nullptr)) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(operation_, other.operation_);
    return *this;
  }
  ~Ref() {
    if (operation_ != nullptr) operation_->drop_reference();
  }

  [[nodiscard]] T* get() const noexcept { return operation_; }
  T* operator->() const noexcept { return operation_; }
  T& operator*() const noexcept { return *operation_; }

 private:
  T* operation_ = nullptr;
};

/// A copy of this is quicker to make than a new one, which fills the room for an Error with zeros.
inline const Result<void>& plain_success() noexcept {
  // It is never destroyed, since threads may still wait while the process exits.
  alignas(Result<void>) static std::array<std::byte, sizeof(Result<void>)> memory;
  static const auto* const success = new (memory.data()) Result<void>;
  return *success;
}

/// An operation with a result of type T. A new one has one reference, which its Work takes over.
template <class T>
class OperationOf : public Operation, public Source<T> {
 public:
  void succeed() { publish(); }
  void fail(Error error) {
    error_ = std::make_unique<Error>(std::move(error));
    publish();
  }
  /// For an operation that an Outbox will publish. Null means success.
  void store_error(std::unique_ptr<Error> error) noexcept { error_ = std::move(error); }
  /// Null unless the operation has failed.
  [[nodiscard]] const Error* failure() const noexcept { return error_.get(); }

  bool wait_for(Duration timeout) noexcept override { return ended() || await(timeout); }
  void cancel() noexcept override {
    if (!ended() && !inherited()) request_cancel();
  }
  bool claim() noexcept override { return !claimed_.exchange(true, std::memory_order_relaxed); }
  bool claim_callback() noexcept final {
    return !(setting_wake_up() ? has_wake_up_ : has_callback_).exchange(true);
  }
  Result<T> take() override {
    if (!ended() || error_) [[unlikely]]
      return take_error();
    if constexpr (std::is_void_v<T>) {
      return plain_success();
    } else {
      return std::move(value);
    }
  }
  void on_done(std::unique_ptr<Callback> callback) override {
    call_when_ended(std::move(callback));
  }
  void release(bool detached) noexcept final {
    if (inherited()) return;
    if (!claimed_.load(std::memory_order_relaxed)) abandon(detached);
    drop_reference();
  }

  /// Filled in before `succeed`.
  std::conditional_t<std::is_void_v<T>, std::monostate, T> value;

 private:
  [[gnu::noinline]] Result<T> take_error() const { return ended() ? *error_ : forked_error(); }

  std::atomic<bool> claimed_{false};
  std::atomic<bool> has_callback_{false};
  std::atomic<bool> has_wake_up_{false};
  std::unique_ptr<Error> error_;
};

/// An operation with no I/O of its own, whose callback runs on `queue`, or on any worker if that is
/// null.
template <class T>
class PlainOperation : public OperationOf<T> {
 public:
  explicit PlainOperation(std::shared_ptr<SerialQueue> queue) : queue_(std::move(queue)) {}

 private:
  [[nodiscard]] SerialQueue* callback_queue() const final { return queue_.get(); }

  std::shared_ptr<SerialQueue> queue_;
};

/// A Work that has already failed.
template <class T>
Work<T> failed_work(Error error, std::shared_ptr<SerialQueue> queue = nullptr) {
  auto* operation = new PlainOperation<T>(std::move(queue));
  Work<T> work(operation);
  operation->fail(std::move(error));
  return work;
}

}  // namespace manyworld::detail
