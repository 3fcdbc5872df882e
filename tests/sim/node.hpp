// A simulated process with one world: the real MembershipView and Directory, driven as
// worlds/membership/connector.cpp drives them, with the handshake of src/link/ and the timer of
// watchdog/watchdog.cpp.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "collectives.hpp"
#include "slot.hpp"
#include "worlds/membership/directory.hpp"
#include "worlds/membership/membership_view.hpp"

namespace manyworld::detail::sim {

class Node : public Actor {
 public:
  struct Birth {
    int rank = 0;
    std::uint64_t incarnation = 0;
    int machine = 0;
    int port = 0;
    Duration timeout{};
  };

  enum class Exit { crash, crash_with_reset, power_cut, leave, closed };

  Node(Scene& scene, const Birth& birth);

  void exit(Exit how);
  void pause();
  void wake();
  void evict(int rank);

  void on_readable(Socket& socket);
  /// These two are put off until `run_posted`, as the real ones go through the control loop.
  void post_roster(ConstBytes bytes) { posted_.push_back({-1, bytes}); }
  void on_session_ended(const Session& session) { posted_.push_back({session.rank(), {}}); }
  void run_posted();

  template <class... Parts>
  void log(const Parts&... parts) const {
    if (!ended) stage_.log(run(), parts...);
  }

  [[nodiscard]] Scene& scene() const noexcept { return scene_; }
  [[nodiscard]] int rank() const noexcept { return birth_.rank; }
  [[nodiscard]] std::uint64_t incarnation() const noexcept { return birth_.incarnation; }
  [[nodiscard]] Run run() const noexcept { return {birth_.incarnation}; }
  [[nodiscard]] int machine() const noexcept { return birth_.machine; }
  [[nodiscard]] int port() const noexcept { return birth_.port; }
  [[nodiscard]] Duration timeout() const noexcept { return birth_.timeout; }
  [[nodiscard]] bool running() const noexcept { return !paused && !ended; }
  [[nodiscard]] Slot& slot(int rank) { return slots_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] Collectives& collectives() noexcept { return collectives_; }
  [[nodiscard]] std::optional<Epoch> epoch() const;
  /// Whether the rank has a session, or the MembershipView is yet to hear of its end.
  [[nodiscard]] bool counts_on(int rank) const { return sessions_[rank] != nullptr; }

  [[nodiscard]] Session::Mark mark() const;
  /// The last moment at which this process is not running.
  [[nodiscard]] TimePoint idle_until() const noexcept { return running() ? woke_at_ : never; }

  /// The referee's notes, which the process itself never reads.
  struct Record {
    /// By rank: the incarnation that a host named last.
    std::array<std::uint64_t, max_ranks> named{};
    std::vector<std::uint64_t> met;
    bool met_a_host = false;
    bool has_lost_one = false;
    bool ever_formed = false;
    /// It has been told that the world formed, since it last lost a session.
    bool formed = false;
  } record;

 private:
  struct Posted {
    int ended_rank;
    ConstBytes roster;
  };

  void tick();
  void act(const MembershipView::Action& action);
  void close(Errc code);

  void dial(const MembershipView::Action& action);
  void send_note(Socket& socket, Packet::Kind kind, std::uint64_t value = 0);
  void on_answer(Socket& socket, const Packet& note);
  void fail_dial(Socket& socket, RefusalCode code, std::string_view why);
  void on_question(Socket& socket, const Packet& note);
  std::optional<RefusalCode> review(const Node& dialer, std::uint64_t expected);
  [[nodiscard]] bool has_evicted(const Node& other) const;

  void connect(int rank, Socket& socket);
  void reap(int rank);
  void announce();

  void watch(TimePoint due);
  void on_watchdog();

  Scene& scene_;
  Stage& stage_;
  Birth birth_;
  MembershipView member_;
  Collectives collectives_{*this};
  std::optional<Directory> directory_;
  MembershipView::Actions actions_;
  Directory::Actions announcements_;
  /// By rank. That of this process's own rank stays unused.
  std::vector<Slot> slots_;
  /// The sessions whose end has not been dealt with yet.
  std::array<Session*, max_ranks> sessions_{};
  std::array<Socket*, max_ranks> dials_{};
  std::vector<std::uint64_t> evictions_;
  std::vector<Posted> posted_;
  TimePoint tick_due_ = never;
  TimePoint watchdog_due_ = never;

  TimePoint paused_at_;
  TimePoint woke_at_;
  Duration time_paused_{};
  int pauses_ = 0;
};

}  // namespace manyworld::detail::sim
