// DialQueue: a manager's dials to one address take turns, so that their number costs little.
//
// While nothing answers there, one waiting dial at a time probes it, and the first answer lets all
// go. While something does, only so many dials are under way that its listener can keep up.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "core/control_loop.hpp"

namespace manyworld::detail {

/// For the control thread only.
class DialQueue : public std::enable_shared_from_this<DialQueue> {
 public:
  /// A manager's queues, by address. Each lasts while somebody holds it.
  using ByAddress = std::map<std::string, std::weak_ptr<DialQueue>>;

  /// One dial, waiting or under way. Dropping it ends that.
  class Turn {
   public:
    Turn(std::shared_ptr<DialQueue> queue, Job start)
        : queue_(std::move(queue)), start_(std::move(start)) {}
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    [[nodiscard]] bool has_come() const noexcept { return round_.has_value(); }

   private:
    friend class DialQueue;

    std::shared_ptr<DialQueue> queue_;
    Job start_;
    /// The queue's `round_` when the turn came.
    std::optional<std::uint64_t> round_;
  };

  static constexpr std::size_t max_under_way = 256;

  /// The time between probes of an address that has not answered for `outage`: 100 ms at most for
  /// the first ten seconds, then a hundredth of the outage, and never more than a second.
  static Duration probe_interval(Duration outage);

  static std::shared_ptr<DialQueue> of(const std::shared_ptr<ByAddress>& queues,
                                       const std::string& address,
                                       std::shared_ptr<ControlLoop> loop);
  DialQueue(std::shared_ptr<ByAddress> queues, std::string address,
            std::shared_ptr<ControlLoop> loop)
      : queues_(std::move(queues)), address_(std::move(address)), loop_(std::move(loop)) {}
  DialQueue(const DialQueue&) = delete;
  DialQueue& operator=(const DialQueue&) = delete;
  ~DialQueue() { queues_->erase(address_); }

  /// If the turn has not come at once, `start` is called when it does, with no lock held.
  /// `unanswered` says that the caller's own last dial got no answer. Only such dials wait for the
  /// end of an outage, so that everybody finds out for itself why it is waiting.
  std::shared_ptr<Turn> ask(bool unanswered, Job start);
  /// A listener has answered a dial, if only to refuse it.
  void on_answer();
  /// A dial has ended with no answer.
  void on_silence();

 private:
  using Waiting = std::deque<std::weak_ptr<Turn>>;

  /// When a dial of that kind may start, unless something happens first.
  [[nodiscard]] TimePoint next_start(bool unanswered) const;
  void begin(Turn& turn, TimePoint now);
  void schedule();
  void start_those_due();

  std::shared_ptr<ByAddress> queues_;
  std::string address_;
  std::shared_ptr<ControlLoop> loop_;
  /// Made when a dial first has to wait.
  std::optional<Timer> timer_;
  Waiting unanswered_;
  Waiting others_;

  /// Dials that hang must not keep the rest waiting, so a new round leaves them out of the count.
  std::uint64_t round_ = 0;
  std::size_t under_way_ = 0;
  TimePoint last_start_{};
  TimePoint silent_since_ = never;
};

}  // namespace manyworld::detail
