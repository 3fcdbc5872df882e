// What the program's calls do at the leader: requests, generations, conversations and waits.
#include <algorithm>

#include "copies.hpp"
#include "leader/leader.hpp"
#include "leader/pool_status.hpp"
#include "options.hpp"

namespace manyworld::serving {
namespace {

Error cancelled_error() noexcept { return make_error(Errc::cancelled, "it was cancelled"); }
Error draining_error() noexcept { return make_error(Errc::closed, "the pool is draining"); }

}  // namespace

Result<void> Leader::prepare(Pending& request) const {
  RequestOptions& options = request.options;
  if (Result<void> valid = check_model(options.model); !valid) return valid;
  if (Result<void> valid = check_params(options.params); !valid) return valid;
  if (Result<void> valid = check_names(request.message); !valid) return valid;
  request.message.from = {};
  if (options.borrow) {
    if (request.conversation == 0 && !request.outputs) return {};
    return make_error(Errc::invalid_argument, "only Pool::submit can borrow its tensors");
  }
  return replace_by_copies(request.message.tensors, std::exchange(options.stream, {}), copier_,
                           max_message_bytes_);
}

Result<void> Leader::admit(Lock& lock, Id id, Pending& request) {
  const auto refuse = [&](Error error) {
    count_ending(request, error);
    return error;
  };
  if (closing_ || closed_) return refuse(closed_error());
  if (request.conversation != 0) {
    const Conversations::Entry* const conversation = dispatcher_.conversation(request.conversation);
    if (conversation == nullptr || conversation->closed) {
      return refuse(make_error(Errc::closed, "the conversation is closed"));
    }
    const std::string& model = conversation->settings.model;
    if (!request.options.model.empty() && request.options.model != model) {
      return refuse({.code = Errc::invalid_argument,
                     .cause = "a step goes to its conversation's model, " + describe_model(model)});
    }
    request.options.model = model;
  } else if (draining_) {
    return refuse(draining_error());
  }
  Pending& added = requests_.emplace(id, std::move(request)).first->second;
  if (added.outputs) {
    added.awaited = added.sleeping = true;
    ++sleeping_requests_;
    if (!reading_) wake_pump_.notify_one();
  }
  transact(lock, [&] { dispatch(id, added); });
  return {};
}

Work<Message> Leader::submit(Message message, const RequestOptions& options, Id conversation) {
  if (inherited()) return inbox_.recv_any();  // It fails with `forked`.
  const Id id = ++last_id_;
  auto answer = std::make_shared<PendingResult>(PromiseOptions{
      .on_cancel = weakly([id](Leader& self) { self.cancel(id); }),
      .on_wait = weakly([id](Leader& self, Duration timeout) { self.read_for(id, timeout); }),
      .on_attend = weakly([id](Leader& self) { self.mark_sleeping(id); }),
      .callbacks = callbacks_,
      .cancel_on_drop = false,
      .on_unread_error =
          weakly([](Leader& self, const Error& error) { self.unread_errors_.add(error); })});
  Work<Message> work = answer->promise.work();
  Pending request{answer, std::move(message), options};
  request.conversation = conversation;
  Result<void> accepted = prepare(request);
  if (accepted) {
    Lock lock(mutex_);
    accepted = admit(lock, id, request);
  }
  if (!accepted) answer->result = std::move(accepted).error();
  return work;
}

std::shared_ptr<OutputQueue> Leader::generate(Message message, const RequestOptions& options,
                                              const GenerationLimits& limits) {
  auto outputs = std::make_shared<OutputQueue>(++last_id_);
  if (inherited()) return outputs;
  Pending request{nullptr, std::move(message), options};
  request.outputs = outputs;
  request.limits = limits;
  Result<void> accepted = check_count(limits.max_unread, "max_unread");
  if (accepted) accepted = prepare(request);
  if (accepted) {
    Lock lock(mutex_);
    accepted = admit(lock, outputs->request, request);
  }
  if (!accepted) outputs->end(std::move(accepted));
  return outputs;
}

std::optional<Result<std::optional<Message>>> Leader::take_output(OutputQueue& outputs) {
  if (inherited()) return ForkCheck::error();
  Lock lock(mutex_);
  auto next = outputs.pop();
  if (next && *next && **next && requests_.contains(outputs.request)) {
    transact(lock, [&] { dispatcher_.on_read(outputs.request); });
  }
  return next;
}

Work<void> Leader::wait_for_output(const std::shared_ptr<OutputQueue>& outputs) {
  const Id id = ++last_id_;
  Promise<void> promise({.on_cancel = weakly([id, queue = std::weak_ptr(outputs)](Leader& self) {
                           const std::shared_ptr<OutputQueue> waited_on = queue.lock();
                           const Lock lock(self.mutex_);
                           if (waited_on) waited_on->cancel_wait(id, cancelled_error());
                         }),
                         .callbacks = callbacks_});
  Work<void> work = promise.work();
  if (inherited()) {
    promise.set({});
  } else {
    const Lock lock(mutex_);
    outputs->add_wait(id, std::move(promise));
  }
  return work;
}

void Leader::cancel_generation(OutputQueue& outputs) noexcept {
  if (inherited()) return;
  std::list<Message> unread;
  Lock lock(mutex_);
  unread = outputs.cancel(cancelled_error());
  if (!requests_.contains(outputs.request)) return;
  transact(lock, [&] {
    end(outputs.request, cancelled_error());
    dispatcher_.cancel(outputs.request);
  });
}

Id Leader::open_conversation(ConversationOptions options) {
  if (inherited()) throw Exception(ForkCheck::error());
  check_model(options.model).value();
  if (options.compact && !options.replay) {
    throw Exception(make_error(Errc::invalid_argument, "compact has no effect with replay off"));
  }
  History history;
  if (options.compact) history.compact = std::make_shared<Compactor>(std::move(options.compact));
  ConversationSettings settings{std::move(options.model), options.replay, options.max_replay_bytes,
                                history.compact != nullptr};
  Lock lock(mutex_);
  if (closing_ || closed_) throw Exception(closed_error());
  if (draining_) throw Exception(draining_error());
  const Id id = ++last_id_;
  bool opened = false;
  transact(lock, [&] {
    if (options.replay) histories_.emplace(id, std::move(history));
    dispatcher_.open(id, std::move(settings));
    opened = true;
  });
  if (opened) return id;
  close_conversation(id);
  throw Exception(out_of_memory_error());
}

void Leader::close_conversation(Id id) noexcept {
  if (inherited()) return;
  Lock lock(mutex_);
  if (!closed_) transact(lock, [&] { dispatcher_.close(id); });
}

void Leader::cancel(Id id) {
  Error cancelled = cancelled_error();
  Lock lock(mutex_);
  transact(lock, [&] {
    if (const auto entry = goal_waits_.extract(id)) {
      entry.mapped().promise.set(std::move(cancelled));
      wake_reader_of(id);
    } else {
      end(id, std::move(cancelled));
      dispatcher_.cancel(id);
    }
  });
}

Work<void> Leader::wait_for_goal(Goal goal, const WaitOptions& options,
                                 std::optional<std::string> model) {
  const Id id = ++last_id_;
  Promise<void> promise(
      {.on_cancel = weakly([id](Leader& self) { self.cancel(id); }),
       .on_wait = weakly([id](Leader& self, Duration timeout) { self.read_for(id, timeout); }),
       .callbacks = callbacks_});
  Work<void> work = promise.work();
  if (inherited()) {
    // A forked child has nothing to close.
    promise.set(goal == Goal::closed ? Result<void>() : ForkCheck::error());
    return work;
  }
  Lock lock(mutex_);
  goal_waits_.emplace(id, GoalWait{goal, after(Clock::now(), options.timeout), std::move(promise),
                                   std::move(model)});
  if (goal == Goal::drained && !std::exchange(draining_, true)) readiness_as_of_.reset();
  transact(lock, [] {});
  return work;
}

std::string Leader::obstacle_to(const GoalWait& wait, TimePoint now) const {
  if (wait.goal == Goal::room) return dispatcher_.has_room() ? "" : "the queue is full";
  if (wait.goal == Goal::ready) {
    return wait.model ? dispatcher_.fleet().obstacle(*wait.model) : dispatcher_.fleet().obstacle();
  }
  if (!requests_.empty()) return std::to_string(requests_.size()) + " request(s) are unfinished";
  return dispatcher_.conversations().any_used_after(now - transfer_timeout_)
             ? "a conversation is still in use"
             : "";
}

void Leader::end_goal_waits(TimePoint now) {
  const auto result_of = [&](const GoalWait& wait) -> std::optional<Result<void>> {
    if (wait.goal == Goal::closed) return closed_ ? std::optional(Result<void>()) : std::nullopt;
    if (closing_ || closed_) return closed_error();
    if (draining_ && wait.goal == Goal::ready) return draining_error();
    const std::string obstacle = obstacle_to(wait, now);
    if (obstacle.empty()) return Result<void>();
    if (now < wait.deadline) return std::nullopt;
    return Error{.code = Errc::timeout, .cause = "timed out: " + obstacle};
  };
  std::erase_if(goal_waits_, [&](const auto& each) {
    std::optional<Result<void>> result = result_of(each.second);
    if (!result) return false;
    each.second.promise.set(std::move(*result));
    wake_reader_of(each.first);
    return true;
  });
}

std::string Leader::reason_not_ready() const {
  if (closing_ || closed_) return closed_error().cause;
  return draining_ ? draining_error().cause : dispatcher_.fleet().obstacle();
}

std::string Leader::not_ready() {
  const Lock lock(mutex_);
  return reason_not_ready();
}

PoolStatus Leader::status() {
  if (inherited()) return {.not_ready = ForkCheck::error().cause};
  const Lock lock(mutex_);
  PoolStatus status = status_of(dispatcher_, closed_, [&](Id id, ReplicaStatus& replica) {
    const Peer& peer = sessions_.at(id).peer;
    replica.name = replica_name_in(peer.world_name());
    replica.pid = peer.pid();
  });
  status.unread_errors = unread_errors_.total();
  status.not_ready = reason_not_ready();
  return status;
}

}  // namespace manyworld::serving
