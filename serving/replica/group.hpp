// Group: this rank's place among the ranks of one replica. It brings them together, and notices
// when one is gone. Lockstep runs their turns.
//
// The ranks meet before their first turn, and again after a failed turn or a loss. A meeting
// regroups the world, checks that the ranks still have the same states, and clears away the
// messages from before it. It runs on a worker, so that `run_for` can return meanwhile.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <span>

#include "common.hpp"
#include "manyworld/promise.hpp"
#include "manyworld/world.hpp"

namespace manyworld::serving {

/// The group's own messages have tags from here on.
enum class GroupTag : Tag {
  turn = ~Tag{0} - 15,  ///< From rank 0 a Turn, and to it a RankReport.
  marker,               ///< Whatever came before it is from before the meeting.
  out,                  ///< The sender has dropped its states.
  end,                  ///< From rank 0 "stop", and to it "drain".
};

constexpr Tag tag_of(GroupTag tag) noexcept { return static_cast<Tag>(tag); }

class Group : public std::enable_shared_from_this<Group> {
 public:
  enum class Phase {
    lost,     ///< Also at first. The running thread must drop its states, and call `form`.
    forming,  ///< The ranks meet, with no states.
    whole,
    mending,  ///< They meet after a failed turn, and keep their states.
  };

  /// They run under no lock of the group's.
  struct Hooks {
    std::function<void()> on_change;
    /// A few times a second, on the worker.
    std::function<void()> on_tick;
    /// On rank 0: another rank was told to drain.
    std::function<void()> on_drain;
    /// On the other ranks: a pool has evicted the replica.
    std::function<void(const Error&)> on_evicted;
    std::function<void(const std::string&)> warn;
  };

  /// The sessions from one forming until the next loss. This rank's own Peer is empty.
  struct Roster {
    std::vector<Peer> peers{};
    std::uint64_t generation = 0;
  };

  Group(World world, Hooks hooks) : world_(std::move(world)), hooks_(std::move(hooks)) {}
  void start();

  [[nodiscard]] const World& world() const noexcept { return world_; }
  [[nodiscard]] bool leads() const noexcept { return world_.rank() == 0; }
  [[nodiscard]] Phase phase();
  /// Set once rank 0 has ended the replica, or the world has closed.
  [[nodiscard]] std::optional<Result<void>> outcome();
  /// Why the ranks cannot serve; empty if they can.
  [[nodiscard]] std::string obstacle();

  /// The ranks form only if all give the same `identity`.
  void form(std::string_view identity);
  void mend();
  /// Makes every rank drop its states. With `quietly`, this rank's `on_change` is not called.
  void lose(const std::string& reason, bool quietly = false);
  /// The same, and the other ranks' `on_evicted` run.
  void evict(const Error& error);
  /// Loses the group if one of its sessions has ended. True if `roster` is still the current one.
  bool holds(const Roster& roster);
  /// Fails the collectives of all ranks until the next meeting.
  void interrupt() const;
  void ask_to_drain() const;
  /// On rank 0 this ends the other ranks too. It waits for the worker to let go of the world.
  void close() noexcept;

  /// Empty unless the group is whole. While `busy`, closing interrupts the other ranks.
  std::optional<Roster> roster(bool busy);
  void rest();

  /// Waits until `work` has ended, and says whether it has. A loss or `close` cancels it, and with
  /// `heeds_stop` so does the end of rank 0.
  template <class T>
  bool await(const Work<T>& work, const Roster& roster, TimePoint until = never,
             bool heeds_stop = false) {
    const Waiter waiter(*this, roster.generation, heeds_stop, [&work] { work.cancel(); });
    return work.wait_for(until == never ? Duration::max() : until - Clock::now());
  }

  /// The ranks with which the program has an unfinished send or receive.
  [[nodiscard]] std::vector<int> ranks_awaited_by_program();

 private:
  using Lock = std::unique_lock<std::mutex>;

  class Waiter {
   public:
    Waiter(Group& group, std::uint64_t generation, bool stops, std::function<void()> on_cancel);
    Waiter(const Waiter&) = delete;
    Waiter& operator=(const Waiter&) = delete;
    ~Waiter();

    const bool heeds_stop;
    const std::function<void()> cancel;

   private:
    Group& group_;
  };

  /// A standing receive of one note.
  struct Listener {
    Peer peer{};
    Work<Message> note{};
  };

  /// After `refused`, the next one waits for a moment.
  enum class Meeting { succeeded, failed, refused };

  // In group.cpp.
  void work();
  void break_up(const std::string& reason, bool evicted, bool quietly);
  /// With the lock held: ends the generation, and tells the other ranks unless `note` is empty.
  void drop_roster(const std::string& note);
  void listen_for_ends();
  void on_note(Work<Message>& note, std::function<void(const Result<Message>&)> handle) const;
  void on_end();
  /// False if `roster` is no longer the current one.
  bool adopt(const Roster& roster);
  void on_out(std::uint64_t generation, const Result<Message>& note);

  // In meeting.cpp.
  Meeting meet(Roster roster, bool has_states, std::uint64_t identity);
  bool reach_replacements(const Roster& roster);
  bool clear_messages(const Roster& roster, std::uint64_t meeting, bool all_tags);

  const World world_;
  const Hooks hooks_;
  const CallbackQueue notes_;
  const CallbackQueue worker_;
  /// These two belong to the worker.
  std::vector<Peer> reached_;
  bool has_met_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  Phase phase_ = Phase::lost;
  Roster roster_;
  std::uint64_t identity_ = 0;
  std::string refusal_;
  bool meeting_ = false;
  bool busy_ = false;
  bool closed_ = false;
  std::optional<Result<void>> outcome_;
  std::vector<Listener> outs_;
  std::vector<Listener> ends_;
  std::list<const Waiter*> waiters_;
};

/// The same in every process.
std::uint64_t digest_of(std::string_view bytes) noexcept;

/// An all_reduce with `bit_or` over a few words. Each use has an odd length of its own, so that the
/// world tells it from the others, and from a handler's collectives.
struct Union {
  Union(const World& world, std::span<const std::uint64_t> own)
      : words(Tensor::of(own)), work(world.all_reduce(words, ReduceOp::bit_or)) {}

  [[nodiscard]] std::uint64_t operator[](std::size_t index) const {
    return words.values<std::uint64_t>()[index];
  }
  /// For ranks that began with a digest and its complement: whether all had the same.
  [[nodiscard]] bool is_unanimous() const { return ((*this)[0] & (*this)[1]) == 0; }

  Tensor words;
  Work<void> work;
};

}  // namespace manyworld::serving
