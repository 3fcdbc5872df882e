// DialQueue: a manager's dials to one address take turns.
#include "worlds/membership/dial_queue.hpp"

#include <algorithm>

namespace manyworld::detail {

using namespace std::chrono_literals;

DialQueue::Turn::~Turn() {
  if (round_ != queue_->round_) return;
  --queue_->under_way_;
  queue_->schedule();
}

Duration DialQueue::probe_interval(Duration outage) {
  return std::min(outage, std::clamp<Duration>(outage / 100, 100ms, 1s));
}

std::shared_ptr<DialQueue> DialQueue::of(const std::shared_ptr<ByAddress>& queues,
                                         const std::string& address,
                                         std::shared_ptr<ControlLoop> loop) {
  std::weak_ptr<DialQueue>& entry = (*queues)[address];
  std::shared_ptr<DialQueue> queue = entry.lock();
  if (!queue) entry = queue = std::make_shared<DialQueue>(queues, address, std::move(loop));
  return queue;
}

std::shared_ptr<DialQueue::Turn> DialQueue::ask(bool unanswered, Job start) {
  auto turn = std::make_shared<Turn>(shared_from_this(), std::move(start));
  Waiting& waiting = unanswered ? unanswered_ : others_;
  if (const TimePoint now = Clock::now(); waiting.empty() && next_start(unanswered) <= now) {
    begin(*turn, now);
    return turn;
  }
  if (!timer_) timer_.emplace(*loop_, weakly(weak_from_this(), &DialQueue::start_those_due));
  waiting.push_back(turn);
  schedule();
  return turn;
}

void DialQueue::on_answer() {
  if (std::exchange(silent_since_, never) != never) schedule();
}

void DialQueue::on_silence() { silent_since_ = std::min(silent_since_, Clock::now()); }

TimePoint DialQueue::next_start(bool unanswered) const {
  constexpr Duration longest_round = 500ms;
  if (unanswered && silent_since_ != never) {
    return last_start_ + probe_interval(std::max(last_start_ - silent_since_, Duration::zero()));
  }
  return under_way_ < max_under_way ? last_start_ : last_start_ + longest_round;
}

void DialQueue::begin(Turn& turn, TimePoint now) {
  if (under_way_ == max_under_way) {
    ++round_;
    under_way_ = 0;
  }
  ++under_way_;
  turn.round_ = round_;
  last_start_ = now;
}

void DialQueue::schedule() {
  if (!timer_) return;
  if (!others_.empty()) timer_->arm(next_start(false));
  if (!unanswered_.empty()) timer_->arm(next_start(true));
}

void DialQueue::start_those_due() {
  for (const bool unanswered : {true, false}) {
    Waiting& waiting = unanswered ? unanswered_ : others_;
    for (TimePoint now; !waiting.empty() && next_start(unanswered) <= (now = Clock::now());) {
      const std::shared_ptr<Turn> turn = waiting.front().lock();
      waiting.pop_front();
      if (!turn) continue;
      begin(*turn, now);
      turn->start_();
    }
  }
  schedule();
}

}  // namespace manyworld::detail
