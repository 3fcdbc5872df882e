// One schedule: a phase of faults, and then a healed phase that must converge.
#include "schedule.hpp"

#include "faults.hpp"
#include "program.hpp"

namespace manyworld::detail::sim {
namespace {

/// Long enough for any message that can move to get through, behind all the others.
constexpr Duration traffic_time = 5s;

class Schedule {
 public:
  Schedule(std::uint64_t seed, Coverage& coverage, std::string* trace)
      : scene_(seed, coverage, trace),
        stage_(scene_.stage),
        random_(stage_.random),
        plan_(scene_.plan),
        faults_(scene_) {}

  void play() {
    stage_.log({}, plan_.size, " ranks, a window of ", plan_.window, ", a transfer timeout of ",
               plan_.transfer_timeout, plan_.fetches_ahead ? ", inboxes" : "");
    wreak_havoc();
    heal();
    exchange_messages();
    resume_collectives();
    finish_and_leave();
    scene_.referee.on_curtain();
  }

 private:
  void wreak_havoc() {
    choose_pair();
    const int steps_per_fault = random_.among({4, 8, 16});
    stage_.run_for(random_.spread(1ms, 100ms));
    for (int steps = random_.between(20, 100); steps != 0; --steps) {
      stage_.run_for(random_.one_in(12) ? random_.spread(plan_.timeout / 8, 2 * plan_.timeout)
                                        : random_.spread(5us, 5ms));
      if (random_.one_in(steps_per_fault)) {
        faults_.strike();
      } else if (plan_.collectives && random_.one_in(2)) {
        run_collectives();
      } else {
        run_programs();
      }
    }
  }

  /// Traffic keeps to one pair for a while, so that its window fills and its operations collide.
  void choose_pair() {
    sender_ = random_.below(plan_.size);
    receiver_ = (sender_ + random_.between(1, plan_.size - 1)) % plan_.size;
  }

  void run_programs() {
    if (random_.one_in(16)) choose_pair();
    if (random_.one_in(2)) {
      if (Node* node = faults_.running_in(sender_)) act_as_sender(*node, receiver_);
    } else if (Node* node = faults_.running_in(receiver_)) {
      act_as_receiver(*node, sender_);
    }
  }

  void run_collectives() {
    for (Node* node : scene_.nodes) {
      if (node->running() && !random_.one_in(8)) act_in_collectives_soon(*node);
    }
  }

  void heal() {
    stage_.log({}, "THE FAULTS END");
    faults_.stop();
    // Handshakes that were held up may still end a session, until they have all arrived.
    stage_.run_for(Network::max_retransmission + 4 * Network::max_latency);
    // A member may have to notice a dead link, lose its rank to a rival that has died too, and
    // then be restarted and wait for the host to notice that.
    const Duration limit = 3 * faults_.longest_timeout() + plan_.transfer_timeout + 1s;
    const bool whole = wait_until(limit, [&] {
      faults_.fill_vacancies();
      return find_members();
    });
    require(whole, Promise::healing_is_automatic, "the world is not whole ", limit,
            " after the faults ended");
    stage_.log({}, "THE WORLD IS WHOLE");
    for_each_direction(
        [&](Node& from, Node& to) { sessions_.push_back(from.slot(to.rank()).live()); });
  }

  /// Whether each rank has one member, all know that, and each pair has a sound connection.
  bool find_members() {
    Node* host = scene_.listener_on(0);
    members_ = {host};
    for (int rank = 1; rank < plan_.size; ++rank) {
      const Session* session = host->slot(rank).live();
      if (session == nullptr) return false;
      members_.push_back(&session->peer());
    }
    bool whole = true;
    for_each_direction([&](Node& from, Node& to) {
      const Session* session = from.slot(to.rank()).live();
      whole = whole && session != nullptr && &session->peer() == &to && is_sound(*session) &&
              from.record.formed && from.epoch() == host->epoch();
    });
    return whole;
  }

  static bool is_sound(const Session& session) {
    const Socket& socket = session.socket();
    return !socket.dead && !socket.far->closed && socket.far->session != nullptr &&
           std::ranges::none_of(session.letters(), &Letter::stalled);
  }

  void exchange_messages() {
    for_each_direction([&](Node& from, Node& to) {
      // The first ones may be spent on reporting losses.
      do {
        send(from, to.rank());
      } while (!scene_.letters.back().sender->live());
    });
    for (int steps = 0; steps < 12; ++steps) {
      stage_.run_for(random_.spread(5us, 5ms));
      run_programs();
    }
    const Request* starved = nullptr;
    if (!wait_until(traffic_time, [&] { return (starved = find_starved_receive()) == nullptr; })) {
      violate(Promise::every_operation_ends,
              {"receive q", starved->id, " waits, though a message for it was sent"});
    }
    stage_.log({}, "ALL RECEIVE WHAT IS LEFT");
    const Letter* missing = nullptr;
    if (!wait_until(traffic_time, [&] { return (missing = receive_the_rest()) == nullptr; })) {
      violate(Promise::survivors_carry_on, {"m", missing->id, " never gets through"});
    }
  }

  static bool is_outstanding(const Letter& letter) {
    return letter.fate == Letter::Fate::unmatched || letter.fate == Letter::Fate::matched;
  }

  /// No receive may wait behind messages of other tags that nobody asks for.
  [[nodiscard]] const Request* find_starved_receive() const {
    for (const Request& request : scene_.requests) {
      if (request.ended || std::ranges::count(sessions_, request.session) == 0) continue;
      for (const Letter* letter : request.session->socket().far->session->letters()) {
        if (is_outstanding(*letter) && takes(request.tag, letter->tag)) return &request;
      }
    }
    return nullptr;
  }

  /// Posts receives for the messages that have none. Returns one that is not through yet, or null.
  const Letter* receive_the_rest() {
    const Letter* missing = nullptr;
    for (const Session* session : sessions_) {
      std::size_t unmatched = 0;
      for (const Letter* letter : session->letters()) {
        if (is_outstanding(*letter) || letter->stage != Letter::Stage::ended) missing = letter;
        unmatched += letter->fate == Letter::Fate::unmatched ? 1 : 0;
      }
      std::size_t posted = 0;
      session->socket().far->session->matcher().waiting().for_each(
          [&](const Receive& each) { posted += each.tag ? 0 : 1; });
      for (; posted < unmatched; ++posted)
        receive(session->peer(), session->node().rank(), any_tag);
    }
    return missing;
  }

  /// A program that regroups whenever a collective fails must get going again, whatever state
  /// the faults have left it in, with no timeout.
  void resume_collectives() {
    stage_.log({}, "ALL RESUME THEIR COLLECTIVES");
    faults_.retire();
    for (Node* node : scene_.nodes) {
      if (!node->ended && members_[node->rank()] != node) node->exit(Node::Exit::crash);
    }
    const auto earlier_calls = static_cast<int>(scene_.calls.size());
    const auto has_resumed = [&](Node& node) {
      const Call* call = node.collectives().latest();
      return call != nullptr && !call->regroup && call->stage == Call::Stage::succeeded &&
             std::ranges::all_of(call->met, [&](const Call* each) {
               return each == nullptr || each->id > earlier_calls;
             });
    };
    Node* behind = nullptr;
    wait_until(traffic_time, [&] {
      behind = nullptr;
      for (Node* node : members_) {
        if (has_resumed(*node)) continue;
        behind = node;
        if (node->collectives().unfinished() == 0) call_next(*node);
      }
      return behind == nullptr;
    });
    if (behind == nullptr) return;
    violate(Promise::every_operation_ends, {"the collectives never resume; ", behind->run(),
                                            " is at c", behind->collectives().latest()->id});
  }

  /// Each rank leaves the moment that it is done, which must fail nothing for the slower ones.
  void finish_and_leave() {
    stage_.log({}, "ALL FINISH AND LEAVE");
    for (Node* node : members_) {
      call_next(*node);
      stage_.run_for(random_.spread(5us, 2ms));
    }
    for (Node* node : members_) call_next(*node, true);
    sessions_.clear();
    wait_until(traffic_time, [&] { return std::ranges::all_of(members_, &Node::ended); });
    for (Node* node : members_) {
      const Call& call = *node->collectives().latest();
      require(!call.regroup && call.stage == Call::Stage::succeeded, Promise::survivors_carry_on,
              "c", call.id, " did not succeed, though every rank had made that call");
    }
  }

  template <class Condition>
  bool wait_until(Duration limit, Condition&& condition) {
    const TimePoint deadline = stage_.now() + limit;
    for (;; stage_.run_for(10ms)) {
      for (const Session* session : sessions_) {
        require(session->live(), Promise::survivors_carry_on, session->node().run(), " lost ",
                session->peer().run(), " after the world had healed");
      }
      if (condition()) return true;
      if (stage_.now() >= deadline) return false;
    }
  }

  template <class F>
  void for_each_direction(F&& function) {
    for (Node* from : members_) {
      for (Node* to : members_) {
        if (from != to) function(*from, *to);
      }
    }
  }

  Scene scene_;
  Stage& stage_;
  Random& random_;
  const Plan& plan_;
  Faults faults_;
  int sender_ = 0;
  int receiver_ = 0;
  /// By rank, and their sessions with each other, once the world has healed.
  std::vector<Node*> members_;
  std::vector<const Session*> sessions_;
};

}  // namespace

std::optional<Violation> play(std::uint64_t seed, Coverage& coverage, std::string* trace) {
  try {
    Schedule(seed, coverage, trace).play();
  } catch (const Violation& violation) {
    return violation;
  }
  return {};
}

}  // namespace manyworld::detail::sim
