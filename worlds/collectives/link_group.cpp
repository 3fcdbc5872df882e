// The group that runs collectives over the sessions' own links.
#include "worlds/collectives/link_group.hpp"

#include "collective/over_links.hpp"

namespace manyworld::detail {
namespace {

template <class F>
void for_each_session(const SessionsByRank& circle, F function) {
  for (const std::shared_ptr<Session>& session : circle) {
    if (session) function(*session);
  }
}

/// Whoever waits for one transfer moves them all, since the peers wait for theirs.
class GroupStreamOp final : public StreamOp {
 public:
  GroupStreamOp(Bytes memory, const std::optional<Fold>& how, const SessionsByRank& circle)
      : StreamOp(memory, how), circle_(circle) {}

 private:
  Poll poll() override { return poll_all(circle_, *this); }
  /// The peers are known to be at work on their own chunks.
  [[nodiscard]] Duration least_spin() const override { return std::chrono::milliseconds(1); }
  void mark_sleeping() override { unpark_all(circle_); }

  const SessionsByRank& circle_;
};

class LinkGroup final : public Group, public Wires {
 public:
  LinkGroup(std::shared_ptr<const SessionsByRank> circle, int rank, std::uint64_t epoch,
            const Memory& memory)
      : circle_(std::move(circle)), rank_(rank), epoch_(epoch), memory_(memory) {
    for_each_session(*circle_, [&](Session& session) { session.open_stream(epoch); });
  }

  void run(const GroupCall& call) override {
    try {
      run_over_wires(call, *this);
    } catch (...) {
      abort();
      let_go();
      throw;
    }
    let_go();
  }

  bool on_note(int /*rank*/, ByteReader& /*note*/) override { return false; }

  void abort() override {
    for_each_session(*circle_, [](Session& session) { session.close_stream(); });
  }

 private:
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(circle_->size()); }
  Work<void> send(int peer, Bytes bytes) override {
    return start(&Session::send_on_stream, peer, bytes, {});
  }
  Work<void> receive(int peer, Bytes bytes, const std::optional<Fold>& fold) override {
    return start(&Session::receive_on_stream, peer, bytes, fold);
  }
  [[nodiscard]] bool close_pair() const override {
    const Session* other = size() == 2 ? (*circle_)[rank_ == 0 ? 1 : 0].get() : nullptr;
    return other != nullptr && other->routes().link == Route::shm;
  }

  Bytes scratch(std::size_t bytes) override {
    scratch_ = memory_.on_host(std::array{static_cast<std::int64_t>(bytes)}, uint8);
    return scratch_.bytes();
  }

  Work<void> start(void (Session::*post)(std::uint64_t, StreamOp&), int peer, Bytes bytes,
                   const std::optional<Fold>& fold) {
    Session* session = (*circle_)[static_cast<std::size_t>(peer)].get();
    if (session == nullptr) throw_error(Errc::peer_lost, "rank ", peer, " is gone");
    auto& op = *new GroupStreamOp(bytes, fold, *circle_);
    Work<void> work(&op);
    while (!started_.empty() && started_.front()->ended()) started_.pop_front();
    started_.emplace_back(op);
    (session->*post)(epoch_, op);
    return work;
  }

  void let_go() {
    for (const Ref<StreamOp>& op : started_) op->wait_for(Duration::max());
    started_.clear();
    scratch_ = {};
  }

  const std::shared_ptr<const SessionsByRank> circle_;
  const int rank_;
  const std::uint64_t epoch_;
  const Memory& memory_;
  /// These belong to the worker that is in `run`.
  std::deque<Ref<StreamOp>> started_;
  Tensor scratch_;
};

}  // namespace

Poll poll_all(const SessionsByRank& circle, const Operation& awaited) {
  Poll outcome = Poll::pointless;
  for_each_session(circle, [&](Session& session) {
    const Poll own = session.poll_link(awaited);
    if (own != Poll::pointless && outcome != Poll::progressed) outcome = own;
  });
  return outcome;
}

void unpark_all(const SessionsByRank& circle) {
  for_each_session(circle, [](Session& session) { session.unpark(); });
}

std::shared_ptr<Group> make_link_group(std::shared_ptr<const SessionsByRank> circle, int rank,
                                       std::uint64_t epoch, const Memory& memory) {
  return std::make_shared<LinkGroup>(std::move(circle), rank, epoch, memory);
}

}  // namespace manyworld::detail
