// Binds a world's MembershipView and Directory to real dials and handshakes.
//
// It is guarded by its world's mutex, and changes only on the control thread.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "link/dialer.hpp"
#include "link/publisher.hpp"
#include "watchdog/watchdog.hpp"
#include "worlds/manager/services.hpp"
#include "worlds/membership/directory.hpp"
#include "worlds/membership/membership_view.hpp"
#include "worlds/membership/own_address.hpp"
#include "worlds/runtime/slot.hpp"

namespace manyworld::detail {

/// This side's terms for a world with these settings.
Terms terms_for(const Settings& settings, const Communicator& communicator,
                std::uint64_t incarnation);
/// A refusal if `hello` does not fit a world with these settings.
std::optional<Refusal> check_hello(const Settings& settings, const Communicator& communicator,
                                   const Hello& hello);

class Connector : public std::enable_shared_from_this<Connector> {
 public:
  /// The world. Apart from `run_locked`, it is called with its mutex held.
  class Observer {
   public:
    virtual ~Observer() = default;
    /// Runs `job` under the world's mutex. The connector's timers and dials come in this way.
    virtual void run_locked(const Job& job) = 0;
    virtual void on_joined(const std::shared_ptr<Session>& session) = 0;
    virtual void on_parted(const Error& loss) = 0;
    virtual void on_formed() = 0;
    virtual void on_fatal_error(Error error) = 0;
  };

  struct Parts {
    std::shared_ptr<Context> context;
    Services services;
    /// By rank; this member's own is null.
    std::vector<std::shared_ptr<Slot>> slots;
    /// Null if this member has not had to listen yet.
    std::shared_ptr<Listeners> listeners;
    std::uint64_t incarnation = 0;
    std::weak_ptr<Observer> observer;
  };

  static std::shared_ptr<Connector> make(Parts parts);
  explicit Connector(Parts parts);

  /// Does what is due.
  void tick();
  /// Starts no more sessions, and gives the listeners up.
  void stop();

  HelloReply evaluate_hello(const Hello& hello, const Endpoint& local);
  void admit(const Hello& hello, Connection connection);
  /// The dialer of `hello` has refused this member.
  void on_refused(const Hello& hello, const Refusal& refusal);
  void on_roster(const Roster& roster);
  /// If the rank's session has ended, reports that to the view, the directory and the world.
  void reap(int rank);

  [[nodiscard]] bool ever_formed() const noexcept { return view_.ever_formed(); }
  /// Null if nobody dials this member.
  [[nodiscard]] std::shared_ptr<Listeners> listeners() const { return own_address_.listeners(); }
  [[nodiscard]] std::optional<Epoch> epoch() const;
  /// What is known of why the rank is not connected, besides how its last session ended.
  [[nodiscard]] std::string obstacle(int rank) const;

 private:
  /// The attempts to reach one lower rank, from the first until there is a session.
  struct Dialling {
    MembershipView::Action target{};
    std::shared_ptr<DialQueue> queue;
    /// Whether a listener has answered the last dial that started.
    bool unanswered = false;
    TimePoint since = Clock::now();
    bool warned = false;
    /// These three belong to one dial.
    std::shared_ptr<DialQueue::Turn> turn;
    std::shared_ptr<void> permit;
    std::shared_ptr<Exchange> exchange;
  };

  /// Runs `function` under the world's mutex, if the world still lives.
  template <class F>
  static void enter(const std::weak_ptr<Connector>& weak, F&& function);

  void keep_published();
  /// While members that dial this one are missing, looks now and then whether it has moved.
  void watch_own_address();
  void on_address_timer();
  void tell_host_of_move();
  HelloReply note_move(const Hello& hello);

  void queue_dial(const MembershipView::Action& action);
  /// Starts a dial whose turn has come, or returns why it cannot.
  std::optional<Refusal> start_dial(int rank);
  std::optional<Refusal> check_room_to_dial(int rank, Dialling& dialling) const;
  /// All but what becomes of the dial. Throws Exception.
  DialPlan plan_dial(int rank, std::uint64_t incarnation, const std::string& address);
  Hello make_hello(int to_rank, std::uint64_t to_incarnation, const Endpoint& local);
  /// The caller ticks afterwards.
  void on_dial_failed(int rank, Refusal refusal);
  void warn_if_kept_waiting(int rank);
  void connect(int rank, Connection connection, const std::string& address);
  HelloReply refuse(const Hello& hello, Refusal refusal);
  void announce();
  [[nodiscard]] Places::Holder holder(int rank) const { return {settings_.options.name, rank}; }

  Parts parts_;
  const Settings& settings_;
  OwnAddress own_address_;
  MembershipView view_;
  std::optional<Directory> directory_;
  MembershipView::Actions actions_;
  Directory::Actions announcements_;
  std::shared_ptr<Watchdog> watchdog_;
  std::optional<Timer> timer_;
  bool stopped_ = false;

  /// By rank: the sessions whose end has not been dealt with yet.
  std::vector<std::shared_ptr<Session>> sessions_;
  int higher_ranks_missing_;
  std::map<int, Dialling> dials_;
  /// Made at first use.
  std::optional<Timer> address_timer_;
  /// The host still has the address from before a move, and the dial that is to tell it.
  bool move_untold_ = false;
  std::shared_ptr<Exchange> move_dial_;
  /// Whether any host has ever admitted this member.
  bool admitted_ = false;
  bool has_formed_ = false;
  std::shared_ptr<Resolution> last_listing_ = std::make_shared<Resolution>();
  std::shared_ptr<Publisher> publisher_;
  std::string publishing_failure_;
  std::string last_refusal_;
  TimePoint refusal_logged_at_{};
};

}  // namespace manyworld::detail
