// Loans: the memory of one GPU that the program may get, and may drop while its kernels use it.
#include "gpu/loans.hpp"

#include <algorithm>

#include "core/layout.hpp"
#include "core/loan.hpp"
#include "core/text.hpp"
#include "gpu/running_worlds.hpp"
#include "manyworld/gpu.hpp"

namespace manyworld {
namespace detail {

std::shared_ptr<void> Loans::lend(std::shared_ptr<void> memory, std::size_t bytes,
                                  const FenceRule& rule) {
  void* start = memory.get();
  std::unique_lock lock(mutex_);
  loans_.emplace(start, Loan{std::move(memory), bytes, rule});
  lock.unlock();
  return {start, EndOfLoan{[this, start](bool handed_over) {
            if (!origin_.inherited()) end(start, handed_over);
          }}};
}

void Loans::record_stream(const void* data, Stream stream) {
  const std::lock_guard lock(mutex_);
  Loan& loan = loan_at(data);
  const bool known = std::ranges::count(loan.streams, stream.handle, &Stream::handle) != 0;
  if (loan.rule.recorded_streams_only && !known) loan.streams.push_back(stream);
}

void Loans::reclaim(TimePoint deadline) {
  std::unique_lock lock(mutex_);
  if (!batch_.empty()) ask_for_fence();
  changed_.wait_until(lock, deadline, [this, last = drops_, failures = failed_fences_] {
    return held_drops_.empty() || *held_drops_.begin() > last || failed_fences_ != failures;
  });
}

Loans::Loan& Loans::loan_at(const void* data) {
  if (const auto next = loans_.upper_bound(data); next != loans_.begin()) {
    auto& [start, loan] = *std::prev(next);
    const auto offset =
        reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(start);
    if (offset < loan.bytes) return loan;
  }
  throw_error(Errc::invalid_argument,
              "cannot record a stream for memory that Manyworld did not allocate; tell the "
              "allocator that made the tensor");
}

void Loans::end(const void* start, bool handed_over) {
  std::unique_lock lock(mutex_);
  Loan loan = std::move(loans_.extract(start).mapped());
  lock.unlock();
  if (!handed_over) return;
  Dropped memory = as_dropped(std::move(loan.memory));
  if (loan.rule.recorded_streams_only) return await_streams(memory, loan);
  await_whole_gpu(std::move(memory), loan.bytes, loan.rule);
}

Loans::Dropped Loans::as_dropped(std::shared_ptr<void> memory) {
  std::unique_lock lock(mutex_);
  const std::uint64_t number = ++drops_;
  held_drops_.insert(number);
  lock.unlock();
  return {this, [this, number, memory = std::move(memory)](void*) mutable {
            memory.reset();
            const std::lock_guard later(mutex_);
            held_drops_.erase(number);
            changed_.notify_all();
          }};
}

// A stream that cannot be waited for, as while it captures a graph, is left to the whole fence.
void Loans::await_streams(const Dropped& memory, const Loan& loan) {
  const auto fall_back = [this, memory, bytes = loan.bytes] { await_whole_gpu(memory, bytes, {}); };
  try {
    for (const Stream stream : loan.streams) {
      std::shared_ptr<const GpuEvent> done = gpu_.mark(stream);
      if (!done) continue;
      stream_waits_->post({std::move(done), {}, [fall_back](const Error* failure) {
                             if (failure != nullptr) fall_back();
                           }});
    }
  } catch (const Exception&) {
    fall_back();
  }
}

void Loans::await_whole_gpu(Dropped memory, std::size_t bytes, const FenceRule& rule) {
  const auto share = [](std::size_t part, std::size_t whole) {
    return static_cast<double>(part) / static_cast<double>(std::max<std::size_t>(whole, 1));
  };
  const std::lock_guard lock(mutex_);
  batch_.push_back(std::move(memory));
  batch_filled_ += std::max(share(bytes, rule.batch_bytes), share(1, rule.batch_buffers));
  if (batch_filled_ >= 1 || !RunningWorlds::get().any()) ask_for_fence();
}

void Loans::ask_for_fence() {
  fence_asked_ = true;
  if (!std::exchange(has_worker_, true)) run_on_worker([this] { fence_while_asked(); });
}

void Loans::fence_while_asked() {
  std::unique_lock lock(mutex_);
  while (std::exchange(fence_asked_, false)) {
    std::vector<Dropped> fenced = std::exchange(batch_, {});
    batch_filled_ = 0;
    lock.unlock();
    try {
      gpu_.synchronize();
      fenced.clear();
      lock.lock();
    } catch (const Exception&) {
      // The kernels may still run. The next drop tries again.
      lock.lock();
      std::ranges::move(fenced, std::back_inserter(batch_));
      batch_filled_ = 1;
      ++failed_fences_;
      changed_.notify_all();
    }
  }
  has_worker_ = false;
}

}  // namespace detail

Result<void> record_stream(const Tensor& tensor, Stream stream) {
  try {
    if (!tensor.defined()) detail::throw_error(Errc::invalid_argument, "the tensor is undefined");
    if (!detail::on_cpu(tensor) && tensor.nbytes() != 0) {
      detail::open_gpu(tensor.device()).record_stream(tensor.data(), stream);
    }
    return {};
  } catch (const Exception& error) {
    return error.error();
  }
}

}  // namespace manyworld
