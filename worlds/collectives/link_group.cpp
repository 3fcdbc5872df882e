// The group that runs collectives over the sessions' own links.
#include "worlds/collectives/link_group.hpp"

#include "collective/over_links.hpp"

namespace manyworld::detail {
namespace {

template <class F>
void for_each_session(const SessionsByRank& sessions, F function) {
  for (const std::shared_ptr<Session>& session : sessions) {
    if (session) function(*session);
  }
}

/// Whoever waits for one transfer moves them all, since the peers wait for theirs.
class GroupStreamOp final : public StreamOp {
 public:
  GroupStreamOp(Bytes memory, const std::optional<Fold>& how, const SessionsByRank& sessions)
      : StreamOp(memory, how), sessions_(sessions) {}

 private:
  Poll poll() override { return poll_all(sessions_, *this); }
  /// The peers are known to be at work on their own chunks.
  [[nodiscard]] Duration least_spin() const override { return std::chrono::milliseconds(1); }
  void mark_sleeping() override { unpark_all(sessions_); }

  const SessionsByRank& sessions_;
};

class LinkGroup final : public Group, public PeerStreams {
 public:
  LinkGroup(std::shared_ptr<const SessionsByRank> sessions, int rank, std::uint64_t epoch,
            const Memory& memory)
      : sessions_(std::move(sessions)), rank_(rank), epoch_(epoch), memory_(memory) {
    for_each_session(*sessions_, [&](Session& session) { session.open_stream(epoch); });
  }

  void run(const GroupCall& call) override {
    try {
      run_over_links(call, *this);
    } catch (...) {
      abort();
      wait_for_transfers();
      throw;
    }
    wait_for_transfers();
  }

  bool on_control(int /*rank*/, ByteReader& /*control*/) override { return false; }

  void abort() override {
    for_each_session(*sessions_, [](Session& session) { session.close_stream(); });
  }

 private:
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(sessions_->size()); }
  Work<void> send(int peer, Bytes bytes) override {
    return start(&Session::send_on_stream, peer, bytes, {});
  }
  Work<void> receive(int peer, Bytes bytes, const std::optional<Fold>& fold) override {
    return start(&Session::receive_on_stream, peer, bytes, fold);
  }
  [[nodiscard]] bool is_shm_pair() const override {
    const Session* other = size() == 2 ? (*sessions_)[rank_ == 0 ? 1 : 0].get() : nullptr;
    return other != nullptr && other->routes().link == Route::shm;
  }

  Bytes scratch(std::size_t bytes) override {
    scratch_ = memory_.on_host(std::array{static_cast<std::int64_t>(bytes)}, uint8);
    return scratch_.bytes();
  }

  Work<void> start(void (Session::*post)(std::uint64_t, StreamOp&), int peer, Bytes bytes,
                   const std::optional<Fold>& fold) {
    Session* session = (*sessions_)[static_cast<std::size_t>(peer)].get();
    if (session == nullptr) throw_error(Errc::peer_lost, "rank ", peer, " is gone");
    auto& op = *new GroupStreamOp(bytes, fold, *sessions_);
    Work<void> work(&op);
    while (!started_.empty() && started_.front()->ended()) started_.pop_front();
    started_.emplace_back(op);
    (session->*post)(epoch_, op);
    return work;
  }

  void wait_for_transfers() {
    for (const Ref<StreamOp>& op : started_) op->wait_for(Duration::max());
    started_.clear();
    scratch_ = {};
  }

  const std::shared_ptr<const SessionsByRank> sessions_;
  const int rank_;
  const std::uint64_t epoch_;
  const Memory& memory_;
  /// These belong to the worker that is in `run`.
  std::deque<Ref<StreamOp>> started_;
  Tensor scratch_;
};

}  // namespace

Poll poll_all(const SessionsByRank& sessions, const Operation& awaited) {
  Poll outcome = Poll::pointless;
  for_each_session(sessions, [&](Session& session) {
    const Poll own = session.poll_link(awaited);
    if (own != Poll::pointless && outcome != Poll::progressed) outcome = own;
  });
  return outcome;
}

void unpark_all(const SessionsByRank& sessions) {
  for_each_session(sessions, [](Session& session) { session.unpark(); });
}

std::shared_ptr<Group> make_link_group(std::shared_ptr<const SessionsByRank> sessions, int rank,
                                       std::uint64_t epoch, const Memory& memory) {
  return std::make_shared<LinkGroup>(std::move(sessions), rank, epoch, memory);
}

}  // namespace manyworld::detail
