// The operation behind a Promise, which passes on to its maker what happens to the Work.
#include "manyworld/promise.hpp"
#include "core/operation.hpp"

namespace manyworld {
namespace detail {

struct CallbackQueueImpl {
  std::shared_ptr<Activity> activity = std::make_shared<Activity>();
  std::shared_ptr<SerialQueue> jobs = std::make_shared<SerialQueue>(activity, nullptr);
  OriginProcess origin;
};

template <class T>
class PromisedOperation final : public OperationOf<T> {
 public:
  explicit PromisedOperation(PromiseOptions options) : options_(std::move(options)) {
    watch_for_forks();
  }

  Work<T> make_work() {
    if (has_work_.exchange(true)) return {};
    this->add_reference();
    return Work<T>(&front_);
  }

  bool set(Result<T> result) {
    if (this->inherited() || is_set_.exchange(true)) return false;
    if (!result) {
      this->fail(std::move(result).error());
      record(failed_bit);
      return true;
    }
    if constexpr (!std::is_void_v<T>) this->value = *std::move(result);
    this->succeed();
    return true;
  }

  void drop_promise() {
    if (this->inherited()) return;
    if (!this->ended()) set(dropped_promise_error());
    this->drop_reference();
  }

  [[nodiscard]] bool dropped() const noexcept { return (history_ & dropped_bit) != 0; }

 private:
  static constexpr unsigned failed_bit = 1;
  static constexpr unsigned dropped_bit = 2;

  static Error dropped_promise_error() noexcept {
    try {
      return {.code = Errc::closed, .cause = "its Promise was dropped"};
    } catch (const std::bad_alloc&) {
      return {.code = Errc::closed};
    }
  }

  void record(unsigned bit) {
    const bool other_came_first = history_.fetch_or(bit) != 0;
    if (other_came_first && options_.on_unread_error) options_.on_unread_error(*this->failure());
  }

  /// What the Work sees: the operation, except that a wait first goes to `on_wait`.
  class Front final : public Source<T> {  // NOLINT(*-virtual-class-destructor): it is final.
   public:
    explicit Front(PromisedOperation& operation) : operation_(operation) {}

    bool wait_for(Duration timeout) noexcept override {
      return operation_.wait_for(operation_.lend_thread(timeout));
    }
    void cancel() noexcept override { operation_.cancel(); }
    bool claim() noexcept override { return operation_.claim(); }
    Result<T> take() override { return operation_.take(); }
    bool claim_callback() noexcept override { return operation_.claim_callback(); }
    void on_done(std::unique_ptr<Callback> callback) override {
      operation_.on_done(std::move(callback));
    }
    void release(bool detached) noexcept override { operation_.release(detached); }

   private:
    PromisedOperation& operation_;
  };

  /// Gives the waiting thread to `on_wait`. Returns what is left of `timeout`.
  Duration lend_thread(Duration timeout) {
    if (!options_.on_wait || timeout <= Duration::zero() || this->ended() || this->inherited()) {
      return timeout;
    }
    const TimePoint start = Clock::now();
    options_.on_wait(timeout);
    return timeout - (Clock::now() - start);
  }

  void mark_sleeping() override {
    if (options_.on_attend) options_.on_attend();
  }
  void request_cancel() override {
    if (options_.on_cancel) options_.on_cancel();
  }
  void abandon(bool detached) override {
    record(dropped_bit);
    if (!detached && options_.cancel_on_drop) this->cancel();
  }
  [[nodiscard]] SerialQueue* callback_queue() const override {
    return options_.callbacks ? options_.callbacks->impl_->jobs.get() : nullptr;
  }

  const PromiseOptions options_;
  Front front_{*this};
  std::atomic<bool> has_work_{false};
  std::atomic<bool> is_set_{false};
  std::atomic<unsigned> history_{0};
};

}  // namespace detail

CallbackQueue::CallbackQueue() : impl_(std::make_shared<detail::CallbackQueueImpl>()) {
  detail::watch_for_forks();
}

void CallbackQueue::post(std::function<void()> job) const {
  if (impl_->origin.inherited()) throw Exception(detail::forked_error());
  impl_->jobs->post(std::move(job));
}

void CallbackQueue::flush(Duration timeout) const {
  if (!impl_->origin.inherited()) impl_->activity->wait_idle(detail::deadline_after(timeout));
}

template <class T>
Promise<T>::Promise(PromiseOptions options)
    : operation_(new detail::PromisedOperation<T>(std::move(options))) {}

template <class T>
Promise<T>::Promise(Promise&& other) noexcept
    : operation_(std::exchange(other.operation_, nullptr)) {}

template <class T>
Promise<T>& Promise<T>::operator=(Promise other) noexcept {
  std::swap(operation_, other.operation_);
  return *this;
}

template <class T>
Promise<T>::~Promise() {
  if (operation_ != nullptr) operation_->drop_promise();
}

template <class T>
Work<T> Promise<T>::work() {
  return operation_ != nullptr ? operation_->make_work() : Work<T>();
}

template <class T>
bool Promise<T>::set(Result<T> result) const {
  return operation_ != nullptr && operation_->set(std::move(result));
}

template <class T>
bool Promise<T>::dropped() const noexcept {
  return operation_ != nullptr && operation_->dropped();
}

template class Promise<void>;
template class Promise<Message>;

}  // namespace manyworld
