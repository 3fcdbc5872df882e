// One process's membership of one world.
//
// Its slots, sessions, watchdog, MembershipView and Directory are the library's. The rest is a
// model of worlds/membership/connector.cpp, of how world.cpp leaves, and of the handshake in
// src/link/.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "collectives.hpp"
#include "network.hpp"
#include "records.hpp"
#include "report.hpp"
#include "watchdog/watchdog.hpp"
#include "worlds/membership/directory.hpp"
#include "worlds/membership/membership_view.hpp"
#include "worlds/runtime/context.hpp"

namespace manyworld::detail::sim {

class MembershipChecks;

class Participant final : public SessionOwner, public std::enable_shared_from_this<Participant> {
 public:
  struct Setup {
    int world = 0;
    std::uint64_t incarnation = 0;
    int port = 0;
    Duration timeout{};
    /// It refuses messages with `Layout::max_tensors` tensors.
    bool limits_tensors = false;
  };

  Participant(Process& process, const Setup& setup);

  // These run in its process.

  void start();
  void leave(std::optional<Duration> timeout);
  /// Closes at once, with no goodbye.
  void abort();
  void evict(SessionRecord& session);
  void on_handshake_packets(Socket& socket);
  /// Gives up the library's objects, at the end of the schedule.
  void release();

  template <class... Parts>
  void log(const Parts&... parts) const {
    if (!process_.exited()) trace(who(), parts...);
  }

  [[nodiscard]] Process& process() const noexcept { return process_; }
  [[nodiscard]] int world() const noexcept { return setup_.world; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] int rank() const noexcept { return process_.rank(); }
  [[nodiscard]] std::uint64_t incarnation() const noexcept { return setup_.incarnation; }
  [[nodiscard]] Incarnation who() const noexcept { return {setup_.incarnation}; }
  [[nodiscard]] int port() const noexcept { return setup_.port; }
  [[nodiscard]] Duration timeout() const noexcept { return setup_.timeout; }
  [[nodiscard]] bool listening() const noexcept { return phase_ < Phase::parting; }
  [[nodiscard]] bool closing() const noexcept { return phase_ != Phase::open; }
  [[nodiscard]] bool closed() const noexcept { return phase_ == Phase::closed; }
  [[nodiscard]] const Context& context() const noexcept { return *context_; }
  /// Whether anything still holds on to the world, after `release`.
  [[nodiscard]] bool leaked() const noexcept { return !released_context_.expired(); }
  [[nodiscard]] RankRecord& with(int rank) { return ranks_[static_cast<std::size_t>(rank)]; }
  /// Null while the rank is away.
  [[nodiscard]] SessionRecord* live_session(int rank);
  [[nodiscard]] Collectives& collectives() noexcept { return collectives_; }
  [[nodiscard]] std::optional<Epoch> epoch() const;
  /// Whether the rank has a session, or the MembershipView is yet to hear of its end.
  [[nodiscard]] bool counts_on(int rank) const { return unreaped_[rank] != nullptr; }

  /// For the checks. The participant itself never reads it.
  struct History {
    /// By rank: the incarnation that a host named last.
    std::array<std::uint64_t, max_ranks> named{};
    std::vector<std::uint64_t> met;
    bool met_a_host = false;
    bool has_lost_one = false;
    bool ever_formed = false;
    /// It has been told that the world formed, since it last lost a session.
    bool formed = false;
  } history;

 private:
  enum class Phase {
    open,
    flushing,  ///< Sends that were made before their first session may still get one.
    parting,   ///< The sessions finish and say goodbye.
    closed,
  };

  void on_session_ended(const std::shared_ptr<Session>& session) override;
  void on_roster(const Roster& roster) override;
  void on_eviction(std::uint64_t evicted) override;
  void review_closing() override;

  void tick();
  void act(const MembershipView::Action& action);
  void connect(int rank, Socket& socket);
  void reap(int rank);
  void announce();

  void dial(const MembershipView::Action& action);
  void send_packet(Socket& socket, Packet::Kind kind, std::uint64_t value = 0);
  void on_answer(Socket& socket, const Packet& packet);
  void fail_dial(Socket& socket, RefusalCode code, std::string_view why);
  void on_question(Socket& socket, const Packet& packet);
  std::optional<RefusalCode> review(const Participant& dialer, std::uint64_t expected);
  [[nodiscard]] bool has_evicted(const Participant& other) const;

  void close_with(Errc code);
  void begin_closing(Errc code, Errc told_to_collectives);
  void stop_listening();
  void finish_closing();

  template <class F>
  void for_each_slot(F&& function) {
    for (const RankRecord& other : ranks_) {
      if (other.slot) function(*other.slot);
    }
  }
  [[nodiscard]] bool any_slot(bool (Slot::*test)());
  [[nodiscard]] MembershipChecks& checks() const;

  Process& process_;
  Setup setup_;
  int size_;
  std::shared_ptr<Context> context_;
  std::weak_ptr<Context> released_context_;
  std::array<RankRecord, max_ranks> ranks_;
  std::shared_ptr<Watchdog> watchdog_;
  MembershipView view_;
  std::optional<Directory> directory_;
  Collectives collectives_;
  MembershipView::Actions actions_;
  Directory::Actions announcements_;
  std::optional<Timer> tick_timer_;
  /// By rank: the sessions whose end has not been dealt with yet.
  std::array<SessionRecord*, max_ranks> unreaped_{};
  std::array<Socket*, max_ranks> dials_{};
  std::vector<std::uint64_t> evictions_;

  Phase phase_ = Phase::open;
  std::optional<Timer> leave_timer_;
  TimePoint leave_deadline_ = never;
  /// When the peers' progress was last looked at; `never` unless it leaves with no deadline.
  TimePoint progress_sampled_at_ = never;
};

}  // namespace manyworld::detail::sim
