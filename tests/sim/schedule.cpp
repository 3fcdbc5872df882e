// One schedule: a phase of faults, and then a healed phase in which everything must work.
#include "schedule.hpp"

#include "collective_program.hpp"
#include "faults.hpp"
#include "message_checks.hpp"
#include "program.hpp"
#include "streams.hpp"
#include "worlds/runtime/session.hpp"
#include "worlds/runtime/slot.hpp"

namespace manyworld::detail::sim {
namespace {

/// Long enough for any message that can move to get through, behind all the others.
constexpr Duration traffic_time = 5s;
constexpr Layout small_layout{1, {4}};

template <class F>
void as(Participant& member, F&& function) {
  scheduler().run_in(member.process(), std::forward<F>(function));
}

/// The sends that have been made for `session` by its other end.
template <class F>
void for_each_send_to(const SessionRecord& session, F&& function) {
  for (const SendRecord* send : session.peer().with(session.owner->rank()).sends) {
    if (send->session == session.other_end()) function(*send);
  }
}

class Schedule {
 public:
  explicit Schedule(std::uint64_t seed) : simulation_(seed) {}

  void play() {
    trace({}, plan().worlds, " worlds, the first with ", plan().sizes[0], " ranks; a window of ",
          plan().window, ", an inline limit of ", plan().inline_limit, ", a transfer timeout of ",
          plan().transfer_timeout, plan().shared_memory ? ", shared memory" : ", TCP",
          plan().channels ? ", channels" : "", plan().short_cuts ? ", short cuts" : "",
          plan().world_allocator ? ", an allocator" : "");
    run_with_faults();
    heal();
    exchange_messages();
    receive_leftovers();
    if (plan().worlds > 1) check_isolation();
    if (plan().collectives) {
      resume_collectives();
      leave_after_last_collective();
    }
    for (int world = plan().collectives ? 1 : 0; world < plan().worlds; ++world) {
      leave_with_sends_pending(world);
    }
    shut_down();
  }

 private:
  void run_with_faults() {
    choose_pair();
    const int steps_per_fault = rng().among({4, 8, 16});
    scheduler().run_for(rng().spread(1ms, 100ms));
    for (int steps = rng().between(20, 80); steps != 0; --steps) {
      scheduler().run_for(rng().one_in(20) ? rng().spread(plan().timeout / 8, 2 * plan().timeout)
                                           : rng().spread(5us, 5ms));
      if (rng().one_in(steps_per_fault)) {
        faults_.inject(rng().one_in(2) ? world_ : rng().below(plan().worlds));
      } else if (plan().collectives && rng().one_in(2)) {
        run_collectives();
      } else {
        run_programs();
      }
    }
  }

  /// Traffic keeps to one pair for a while, so that its window fills and its operations collide.
  void choose_pair() {
    world_ = rng().below(plan().worlds);
    const int size = plan().sizes[world_];
    sender_ = rng().below(size);
    receiver_ = (sender_ + rng().between(1, size - 1)) % size;
  }

  void run_programs() {
    if (rng().one_in(20)) choose_pair();
    if (plan().polls && plan().short_cuts && rng().one_in(6)) return send_to_waiting_receives();
    const bool on_stream = plan().streams && rng().one_in(3);
    const bool sends = rng().below(8) < (on_stream ? 4 : plan().sending_steps);
    Participant* member = Faults::running_in(world_, sends ? sender_ : receiver_);
    if (member == nullptr) return;
    const int other = sends ? receiver_ : sender_;
    as(*member, [&] {
      if (on_stream) {
        if (SessionRecord* session = member->with(other).latest) act_on_stream(*session);
      } else if (sends) {
        act_as_sender(*member, other);
      } else {
        if (rng().one_in(2)) check_backlog(*member, other);
        act_as_receiver(*member, other);
      }
    });
  }

  /// The receiver's short cut is for this case, which random steps would seldom make.
  void send_to_waiting_receives() {
    Participant* sender = Faults::running_in(world_, sender_);
    Participant* receiver = Faults::running_in(world_, receiver_);
    if (sender == nullptr || receiver == nullptr) return;
    for (int left = rng().between(1, 3); left != 0; --left) {
      as(*receiver, [&] { receive_into(*receiver, sender_, small_layout); });
      as(*sender, [&] { send(*sender, receiver_, nullptr, small_layout); });
    }
  }

  void run_collectives() {
    for (Participant* member : simulation_.participants) {
      if (member->world() == 0 && member->process().running() && !member->closing() &&
          !rng().one_in(8)) {
        act_in_collectives_soon(*member);
      }
    }
  }

  void heal() {
    trace({}, "THE FAULTS END");
    faults_.stop();
    for (Process& process : simulation_.processes) {
      if (process.running()) scheduler().run_in(process, [&] { read_results(process); });
    }
    // Handshakes that were held up, and sends that time out, may still end a session.
    scheduler().run_for(Network::max_retransmission + 8 * Network::max_latency);
    // A member may have to notice a dead link, lose its rank to a rival that has died too, and
    // then be restarted and wait for the host to notice that. Before that it may have to leave.
    const Duration limit = 3 * faults_.longest_timeout() + 3 * plan().transfer_timeout + 1s;
    TimePoint whole_since = never;
    const bool whole = wait_until(limit, [&] {
      faults_.fill_vacancies();
      const std::size_t sessions = std::exchange(sessions_seen_, simulation_.sessions.size());
      whole_since =
          find_members() && sessions == sessions_seen_ ? std::min(whole_since, now()) : never;
      // A new session refuses the dropped sends that are beyond the peer's limits, and ends.
      return whole_since <= now() - 2 * Network::max_latency;
    });
    require(whole, Promise::healing_is_automatic, "a world is not whole ", limit,
            " after the faults ended");
    trace({}, "THE WORLDS ARE WHOLE");
    faults_.stop_restarting();
    for (int world = 0; world < plan().worlds; ++world) {
      for_each_direction(world, [&](Participant& from, Participant& to) {
        healed_sessions_.push_back(from.live_session(to.rank()));
      });
    }
    for (Participant* member : simulation_.participants) {
      if (members_[member->world()][member->rank()] != member)
        as(*member, [&] { member->abort(); });
    }
  }

  /// Whether each rank has one member, all know that, and each pair has a sound connection.
  bool find_members() {
    bool whole = simulation_.stalled_channels == 0;
    for (int world = 0; world < plan().worlds && whole; ++world) {
      Participant* host = simulation_.listener_on(world, 0);
      if (host == nullptr) return false;
      members_[world] = {host};
      for (int rank = 1; rank < host->size(); ++rank) {
        const SessionRecord* session = host->live_session(rank);
        if (session == nullptr) return false;
        members_[world].push_back(&session->peer());
      }
      for_each_direction(world, [&](Participant& from, Participant& to) {
        const SessionRecord* session = from.live_session(to.rank());
        whole = whole && session != nullptr && &session->peer() == &to && is_sound(*session) &&
                !from.closing() && from.history.formed && from.epoch() == host->epoch();
      });
    }
    return whole;
  }

  static bool is_sound(const SessionRecord& session) {
    return !session.socket->dead && session.other_end() != nullptr && session.other_end()->live();
  }

  void exchange_messages() {
    for (SessionRecord* session : healed_sessions_) {
      as(*session->owner, [&] {
        check_backlog(*session->owner, session->peer().rank());
        report_old_losses(*session);
      });
    }
    for (int steps = 0; steps < 8; ++steps) {
      scheduler().run_for(rng().spread(5us, 2ms));
      run_programs();
    }
    std::string stuck;
    if (!wait_until(traffic_time, [&] { return (stuck = find_stuck_operation()).empty(); })) {
      violate(Promise::every_operation_ends, {stuck});
    }
    trace({}, "ALL RECEIVE WHAT IS LEFT");
    const SendRecord* missing = nullptr;
    const bool delivered = wait_until(traffic_time, [&] {
      missing = nullptr;
      for (SessionRecord* session : healed_sessions_) {
        if (const SendRecord* send = receive_the_rest(*session)) missing = send;
      }
      return missing == nullptr;
    });
    if (!delivered) violate(Promise::survivors_carry_on, {"m", missing->id, " never gets through"});
  }

  /// Once the program has read each loss, its sends by rank must reach the new session.
  static void report_old_losses(SessionRecord& session) {
    Participant& member = *session.owner;
    for (std::uint64_t losses = session.session->ordinal() - 1; losses != 0; --losses) {
      const bool withheld = send(member, session.peer().rank(), nullptr, small_layout).withheld;
      read_results(member.process());
      if (!withheld) return;
    }
    const SendRecord& last = send(member, session.peer().rank(), nullptr, small_layout);
    require(!last.withheld, Promise::healing_is_automatic, "m", last.id,
            " fails with a loss that has been read already");
  }

  /// Describes an operation that should have ended by now. Empty if there is none.
  [[nodiscard]] std::string find_stuck_operation() const {
    const auto given_up = [](const auto* each) {
      return each->cancelled || each->deadline != never;
    };
    for (const Process& process : simulation_.processes) {
      for (const SendRecord* send : process.unfinished_sends) {
        if (given_up(send)) return cat("m", send->id, " was cancelled or timed out, and goes on");
      }
      for (const ReceiveRecord* receive : process.unfinished_receives) {
        if (given_up(receive) || has_message_waiting(*receive)) {
          return cat("q", receive->id, " waits, though it was given up or has a message to take");
        }
      }
      if (std::ranges::any_of(process.unfinished_streams,
                              [](const StreamRecord* each) { return is_starved(*each); })) {
        return "a transfer on the collectives' stream waits, though its bytes were sent";
      }
    }
    return {};
  }

  /// No receive may wait behind messages of other tags that nobody asks for.
  [[nodiscard]] bool has_message_waiting(const ReceiveRecord& receive) const {
    bool found = false;
    for (const SessionRecord* session : healed_sessions_) {
      const bool reaches = receive.owner == nullptr ? &session->owner->process() == receive.process
                                                    : receive.owner == session->owner &&
                                                          receive.rank == session->peer().rank();
      if (!reaches) continue;
      for_each_send_to(*session, [&](const SendRecord& send) {
        found = found || (is_owed(send) && receive.tag.value_or(send.tag) == send.tag);
      });
    }
    return found;
  }

  /// Posts receives for the messages that have none. Returns one that is not through yet, or null.
  static const SendRecord* receive_the_rest(SessionRecord& session) {
    const SendRecord* missing = nullptr;
    const SendRecord* uncertain = nullptr;
    int wanted = 0;
    for_each_send_to(session, [&](const SendRecord& send) {
      if (send.receive == nullptr && send.may_be_missing) uncertain = &send;
      if (is_owed(send) || (send.work.valid() && !send.ended)) missing = &send;
      wanted += send.receive == nullptr && !send.must_not_arrive ? 1 : 0;
    });
    Participant& member = *session.owner;
    const int rank = session.peer().rank();
    if (missing == nullptr && uncertain != nullptr &&
        session.peer().with(member.rank()).slot->status().pending_sends != 0) {
      missing = uncertain;
    }
    if (missing == nullptr) return nullptr;
    for (const ReceiveRecord* each : member.process().unfinished_receives) {
      wanted -= each->owner == &member && each->rank == rank && !each->tag ? 1 : 0;
    }
    as(member, [&] {
      for (; wanted > 0; --wanted) {
        if (receive_any_tag(member, rank, nullptr).failure == Errc::queue_full) {
          return cancel_receives(member.process());
        }
      }
    });
    return missing;
  }

  /// An ended session yields the whole messages that it has left, and then fails.
  void receive_leftovers() {
    for (const SessionRecord* latest : healed_sessions_) {
      for (SessionRecord* old = latest->previous; old != nullptr; old = old->previous) {
        for (const ReceiveRecord* last = nullptr; last == nullptr || !last->failure;) {
          as(*old->owner, [&] { last = &receive_any_tag(*old->owner, old->peer().rank(), old); });
          require(wait_until(traffic_time, [&] { return last->ended; }),
                  Promise::every_operation_ends, "q", last->id, " waits on an ended session");
        }
        check_leftovers(*old);
      }
    }
  }

  /// The first world freezes in the middle of a transfer. That must not hold up the second, which
  /// has the same two processes and so the same control loop and inbox.
  void check_isolation() {
    const int from = rng().below(2);
    Participant& frozen_sender = *members_[0][from];
    Participant& sender = *members_[1][from];
    Process& receiver = members_[1][1 - from]->process();
    if (&members_[0][1 - from]->process() != &receiver || receiver.inbox_closed) return;
    trace({}, "THE FIRST WORLD FREEZES");
    const auto keep_inbox_busy = [&] {
      const auto is_recv_any = [](const ReceiveRecord* each) { return each->owner == nullptr; };
      scheduler().run_in(receiver, [&] {
        while (std::ranges::none_of(receiver.unfinished_receives, is_recv_any)) {
          receive_from_inbox(receiver);
        }
      });
    };
    scheduler().run_in(receiver, [&] { cancel_receives(receiver); });
    keep_inbox_busy();
    const SendRecord* large = nullptr;
    as(frozen_sender, [&] { large = &send(frozen_sender, 1 - from, nullptr, {1, {5000}}); });
    scheduler().run_for(rng().spread(10us, 4 * Network::max_latency));

    const Duration frozen_for = 70ms;  // Too short for any timeout.
    frozen_sender.live_session(1 - from)->socket->far->held_until = now() + frozen_for;
    const SendRecord* small = nullptr;
    as(sender, [&] { small = &send(sender, 1 - from, nullptr, small_layout); });
    const auto arrives = [&](const SendRecord* message, Duration limit) {
      return wait_until(limit, [&] {
        keep_inbox_busy();
        return !is_owed(*message);
      });
    };
    require(arrives(small, frozen_for / 2), Promise::isolation, "m", small->id,
            " is held up by a frozen transfer in another world");
    count(Counter::delivery_beside_frozen_world, is_owed(*large));
    require(arrives(large, traffic_time), Promise::survivors_carry_on, "m", large->id,
            " never gets through");
  }

  /// A program that regroups whenever a collective fails must get going again, whatever state
  /// the faults have left it in, with no timeout.
  void resume_collectives() {
    trace({}, "ALL RESUME THEIR COLLECTIVES");
    const auto earlier_calls = static_cast<int>(simulation_.calls.size());
    const auto has_resumed = [&](Participant& member) {
      const CollectiveCall* call = member.collectives().latest();
      return call != nullptr && !call->regroup && call->stage == CollectiveCall::Stage::succeeded &&
             std::ranges::all_of(call->met, [&](const CollectiveCall* each) {
               return each == nullptr || each->id > earlier_calls;
             });
    };
    Participant* behind = nullptr;
    wait_until(traffic_time, [&] {
      behind = nullptr;
      for (Participant* member : members_[0]) {
        if (has_resumed(*member)) continue;
        behind = member;
        if (member->collectives().unfinished() == 0) as(*member, [&] { call_next(*member); });
      }
      return behind == nullptr;
    });
    if (behind == nullptr) return;
    violate(Promise::every_operation_ends, {"the collectives never resume; ", behind->who(),
                                            " is at c", behind->collectives().latest()->id});
  }

  /// Each rank leaves the moment that it is done, which must fail nothing for the slower ones.
  void leave_after_last_collective() {
    trace({}, "ALL FINISH THEIR COLLECTIVES AND LEAVE");
    for (Participant* member : members_[0]) {
      as(*member, [&] { call_next(*member); });
      scheduler().run_for(rng().spread(5us, 2ms));
    }
    for (Participant* member : members_[0]) as(*member, [&] { call_next(*member, true); });
    wait_for_all_to_leave(0);
    for (Participant* member : members_[0]) {
      const CollectiveCall& call = *member->collectives().latest();
      require(!call.regroup && call.stage == CollectiveCall::Stage::succeeded,
              Promise::survivors_carry_on, "c", call.id,
              " did not succeed, though every rank had made that call");
    }
  }

  /// A member that leaves must first finish its sends, whether or not it has kept their Works.
  void leave_with_sends_pending(int world) {
    trace({}, "ONE SENDS AND LEAVES");
    Participant& leaver = *rng().among(members_[world]);
    const int to_rank = (leaver.rank() + 1) % leaver.size();
    SessionRecord& receiving = *leaver.live_session(to_rank)->other_end();
    forget_healed_sessions(world);
    as(leaver, [&] {
      for (int left = rng().between(1, 4); left != 0; --left) {
        SendRecord& last = send(leaver, to_rank, nullptr, plan().random_layout(rng()));
        if (!last.failure && rng().one_in(2)) drop(last, true);
      }
      leaver.leave({});
    });
    scheduler().run_for(rng().spread(10us, 10ms));
    const SendRecord* missing = nullptr;
    wait_until(traffic_time, [&] {
      missing = receive_the_rest(receiving);
      return missing == nullptr && leaver.closed() && !receiving.live();
    });
    require(missing == nullptr, Promise::survivors_carry_on, leaver.who(),
            " left without finishing its sends");
    require(leaver.closed() && leaver.with(to_rank).slot->cut_off().empty() && !receiving.live() &&
                receiving.session->loss().code == Errc::peer_left,
            Promise::survivors_carry_on, leaver.who(), " did not leave with a goodbye");
    for (Participant* member : members_[world]) as(*member, [&] { member->leave({}); });
    wait_for_all_to_leave(world);
  }

  void forget_healed_sessions(int world) {
    std::erase_if(healed_sessions_,
                  [&](const SessionRecord* each) { return each->owner->world() == world; });
  }

  void wait_for_all_to_leave(int world) {
    forget_healed_sessions(world);
    const auto all_closed = [&] {
      return std::ranges::all_of(members_[world], &Participant::closed);
    };
    require(wait_until(traffic_time, all_closed), Promise::every_operation_ends,
            "a leave never finishes");
  }

  void shut_down() {
    trace({}, "ALL PROCESSES EXIT");
    for (Process& process : simulation_.processes) {
      if (!process.exited()) process.exit(Process::Exit::crash);
    }
    scheduler().run_until_idle();
    simulation_.all_jobs_have_run = true;
    check_all_operations();

    for (Process& process : simulation_.processes) {
      scheduler().run_in(process, [&] { read_results(process); });
    }
    for (ReceiveRecord& receive : simulation_.receives) receive.detached = {};
    for (Process& process : simulation_.processes) process.release();
    scheduler().run_until_idle();
    for (const Participant* member : simulation_.participants) {
      require(!member->leaked(), Promise::bounded_memory, "the world of ", member->who(),
              " is never freed");
    }
    for (const Process& process : simulation_.processes) {
      require(process.budget->claimed() == 0, Promise::bounded_memory, "rank ", process.rank(),
              " never gives ", process.budget->claimed(), " bytes back to its budget");
    }
  }

  template <class Condition>
  bool wait_until(Duration limit, Condition&& condition) {
    const TimePoint deadline = now() + limit;
    for (Duration step = 2ms;; step = std::min<Duration>(step + 2ms, 20ms)) {
      for (const SessionRecord* session : healed_sessions_) {
        require(session->live(), Promise::survivors_carry_on, session->owner->who(), " lost ",
                session->peer().who(), " after the world had healed");
      }
      if (condition()) return true;
      if (now() >= deadline) return false;
      scheduler().run_for(step);
    }
  }

  template <class F>
  void for_each_direction(int world, F&& function) {
    for (Participant* from : members_[world]) {
      for (Participant* to : members_[world]) {
        if (from != to) function(*from, *to);
      }
    }
  }

  Simulation simulation_;
  Faults faults_;
  /// The pair that has the traffic.
  int world_ = 0;
  int sender_ = 0;
  int receiver_ = 0;
  std::size_t sessions_seen_ = 0;
  /// By world and rank, once the worlds have healed.
  std::array<std::vector<Participant*>, max_worlds> members_;
  /// These must live from then on, until their world is left.
  std::vector<SessionRecord*> healed_sessions_;
};

}  // namespace

void play(std::uint64_t seed) {
  playback.seed = seed;
  Schedule(seed).play();
}

}  // namespace manyworld::detail::sim
