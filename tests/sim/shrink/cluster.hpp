// Cluster: the processes of one schedule, and the sessions between them.
//
// Each process has the real Agreement, and the real Gate of the original world. The rest is a model
// of worlds/shrink/family.cpp. There is no clock: any pipe may be the next to deliver.
#pragma once

#include <deque>
#include <iostream>

#include "../random.hpp"
#include "collective/gate.hpp"
#include "core/text.hpp"
#include "worlds/shrink/agreement.hpp"

namespace manyworld::detail::sim {

inline constexpr int max_ranks = 8;

struct Pipe;
struct Process;

/// One process's membership of one world.
struct Member {
  Process* process;
  /// Null in the original.
  SharedLineup lineup{};
  bool closed = false;
  /// The pipe that comes from each rank, while there is a session with it.
  std::array<Pipe*, max_ranks> incoming{};
  /// A session with that rank is starting.
  std::array<bool, max_ranks> dialled{};
  /// What has come for the first sum: the lineup that each sender is in.
  std::array<const Lineup*, max_ranks> shares{};
};

struct Packet {
  enum class Kind { start, note, gate, share, end, review };

  Kind kind;
  SharedShrinkNote note{};
  const GateNote* gate = nullptr;
  const Lineup* share = nullptr;
};

/// One direction of a session. A process also has one to itself, for the jobs that it posts.
struct Pipe {
  Member* from;
  Member* to;
  Pipe* back = nullptr;
  std::vector<Packet> packets{};
  std::size_t next = 0;
  bool busy = false;
  /// Its receiver has given the session up.
  bool ended = false;
};

struct Process {
  Process(int own_rank, int size, std::uint64_t id)
      : rank(own_rank), incarnation(id), agreement(rank, size, id), gate(rank, size, id) {}

  [[nodiscard]] std::uint64_t bit() const { return std::uint64_t{1} << incarnation % 64; }

  const int rank;
  const std::uint64_t incarnation;
  Agreement agreement;
  Gate gate;
  std::uint64_t reported_epoch = 0;
  Pipe* jobs = nullptr;
  bool review_posted = false;

  bool alive = true;
  bool frozen = false;
  /// Another process has been started in its rank.
  bool replaced = false;
  /// A member has met another process in its rank after it. A real host would now refuse it.
  bool displaced = false;
  /// By rank: the last process that it has met.
  std::array<Process*, max_ranks> met{};
  /// The `bit` of each process from which nothing gets through to it.
  std::uint64_t deaf_to = 0;

  Member* original = nullptr;
  Member* joined = nullptr;
  Member* candidate = nullptr;
  /// The world whose shrink is pending.
  Member* called = nullptr;
  Agreement::Outcome outcome = Agreement::Outcome::pending;
  /// What its shrinks have given it.
  std::vector<SharedLineup> results;

  // For the checks.
  /// The processes that knew a lineup when this one started.
  std::vector<const Process*> elders;
  /// The `bit` of each process that it has ever met.
  std::uint64_t has_met = 0;
  bool was_in_an_epoch = false;
};

class Cluster {
 public:
  /// Is told what the programs see.
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual void on_outcome(const Process& process) = 0;
    virtual void on_epoch(const Process& process) = 0;
    virtual void on_sum(const Member& member) = 0;
  };

  Cluster(int size, Random& random, Observer& observer, bool trace)
      : size_(size), random_(random), observer_(observer), trace_(trace) {}

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] std::deque<Process>& processes() { return processes_; }
  /// The last process to be started in that rank.
  [[nodiscard]] Process& holder(int rank) { return *holders_.at(static_cast<std::size_t>(rank)); }

  Process& start(int rank);
  /// Some of what it has sent may never arrive.
  void crash(Process& process);
  /// Gives up most of its sessions on which nothing can come.
  void run_watchdog(Process& process);
  /// Gives up one session, if it has any.
  void reset_a_session(Process& process);
  /// Starts the sessions that it lacks. False if it could start none.
  bool dial(Process& process);

  void shrink(Process& process, Member& world, ShrinkTerms terms);
  /// A timeout or a cancel.
  void give_up(Process& process);
  void regroup(Process& process);
  void stop_collectives(Process& process);
  void leave_original(Process& process);

  /// Delivers up to that many packets. Fewer means that no more can be delivered.
  int deliver(int most);
  /// Delivers and dials until nothing is left to do. False if that never ends.
  bool drain();

  template <class... Parts>
  void say(const Process& process, const Parts&... parts) const {
    if (trace_) std::cout << cat(process.rank, ".", process.incarnation, "  ", parts..., "\n");
  }

 private:
  [[nodiscard]] static bool hindered(const Pipe& pipe);
  bool connect(Member& one, Member& other);
  void send(Pipe& pipe, Packet packet);
  void receive(Pipe& pipe, const Packet& packet);
  void on_started(Pipe& pipe);
  void end_session(Pipe& incoming);
  void close(Member*& member);
  void add_share(Member& member, int rank, const Lineup* lineup);

  void send_notes(Process& process);
  void after_input(Process& process);
  void carry_out_gate_actions(Process& process);
  void review(Process& process);
  void report_formed(Member& member);

  const int size_;
  Random& random_;
  Observer& observer_;
  const bool trace_;
  std::deque<Process> processes_;
  std::array<Process*, max_ranks> holders_{};
  std::deque<Member> members_;
  std::deque<Pipe> pipes_;
  std::deque<GateNote> gate_notes_;
  std::vector<Pipe*> busy_;
  Gate::Actions actions_;
};

/// Such as "{0 1 3}".
std::string describe(const RankSet& ranks, int size);

}  // namespace manyworld::detail::sim
