// A replica: runs what the leader or the previous stage sends, and passes it on along its route.
//
// All that it knows belongs to one session with the leader, and is forgotten with that session.
#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <random>

#include "manyworld/serving.hpp"
#include "note.hpp"

namespace manyworld {
namespace serving {
namespace {

using Kind = Note::Kind;

/// Forgetting a drop costs no more than a run whose result is ignored.
constexpr std::size_t max_early_drops = 1024;
constexpr LeaveOptions brief_leave{.timeout = std::chrono::seconds(1)};

Id random_id() {
  std::random_device source;
  return std::uniform_int_distribution<Id>(1)(source);
}

/// With the receiver's id in the name, a dial cannot reach another process that has its port now.
std::string link_prefix(Id receiver) { return "link/" + std::to_string(receiver) + "/"; }

/// Where the previous stage dials, with port 0 for a free one.
std::string door_address(const std::string& advertised, const std::string& seen_at) {
  if (advertised.empty()) return seen_at.substr(0, seen_at.rfind(':')) + ":0";
  const auto colons = std::ranges::count(advertised, ':');
  if (colons == 0 || advertised.ends_with(']')) return advertised + ":0";
  return colons == 1 || advertised.starts_with('[') ? advertised : "[" + advertised + "]:0";
}

void report_failure(const Peer& leader, Id attempt, Errc code, std::string cause) {
  cause.resize(std::min(cause.size(), max_cause_bytes));
  send(leader, {Kind::failed, attempt, static_cast<std::uint64_t>(code)}, std::move(cause))
      .detach();
}

}  // namespace

class Server : public std::enable_shared_from_this<Server> {
 public:
  explicit Server(ReplicaOptions options) : options_(std::move(options)) {}

  void start() {
    if (options_.stage < 0) {
      throw Exception({.code = Errc::invalid_argument, .cause = "stage must not be negative"});
    }
    require_room_for_notes(options_.world);
    stage_ = static_cast<std::size_t>(options_.stage);
    options_.world.inbox = {};
    options_.world.lookup = {};
    ManagerOptions manager = options_.manager;
    manager.on_event = [weak = weak_from_this()](const Event& event) {
      if (const auto self = weak.lock()) self->on_event(event);
    };
    manager_.emplace(std::move(manager));
    join(name_, options_.address);
  }

  Result<bool> run_for(const Handler& handler, Duration timeout) {
    const TimePoint until = after(Clock::now(), timeout);
    while (!outcome_) {
      if (!next_.valid()) next_ = manager_->recv_any();
      // The news comes first, since it may call the next job off.
      if (next_.wait_for(jobs_.empty() ? until - Clock::now() : Duration::zero())) {
        Result<Message> news = std::exchange(next_, {}).wait();
        try {
          news ? receive(*news) : receive(news.error());
        } catch (const Exception& refusal) {
          outcome_ = refusal.error();
        }
        continue;
      }
      if (!jobs_.empty()) run_job(handler);
      if (Clock::now() >= until) return true;
    }
    jobs_.clear();
    close();
    if (!*outcome_) return outcome_->error();
    return false;
  }

  void drain() {
    const std::lock_guard lock(mutex_);
    draining_ = true;
    if (!leader_) return manager_->inbox().close();
    send(leader_, {Kind::draining}).detach();
  }

  void use_stream(Stream stream) noexcept { stream_ = stream; }
  void close() { manager_->close(); }

 private:
  struct Job {
    Note note;
    Message input;
  };

  struct Link {
    World world;
    /// The session that the leader has been told of.
    Peer peer{};
  };

  World join(std::string name, std::string address) {
    WorldOptions world = options_.world;
    world.name = std::move(name);
    world.rank = 1;
    world.size = 2;
    world.address = std::move(address);
    return manager_->join(world);
  }

  /// On a worker, so that the leader hears of a lost link even while the handler runs.
  void on_event(const Event& event) {
    if (event.kind == EventKind::peer_joined) link(event);
    if (event.peer && event.error) unlink(event.peer, *event.error);
    if (options_.manager.on_event) options_.manager.on_event(event);
    if (event.kind == EventKind::closed && event.error->code == Errc::evicted &&
        options_.on_evicted) {
      options_.on_evicted(*event.error);
    }
  }

  void link(const Event& joined) {
    const std::lock_guard lock(mutex_);
    for (auto& [id, each] : links_) {
      if (each.world != joined.world) continue;
      each.peer = joined.peer;
      send(leader_, {Kind::linked, id}).detach();
    }
  }

  void unlink(const Peer& lost, const Error& error) {
    const std::lock_guard lock(mutex_);
    for (auto& [id, each] : links_) {
      if (each.peer != lost) continue;
      each.peer = {};
      send(leader_, {Kind::unlinked, id}, "the link to the next stage ended: " + error.cause)
          .detach();
    }
  }

  void receive(const Error& error) {
    // What happens to a link is its sender's to report.
    if (!error.world.empty() && error.world != name_ && error.code != Errc::forked) return;
    if (error.code == Errc::closed) {
      outcome_.emplace();
    } else if (error.code == Errc::peer_lost || error.code == Errc::peer_left) {
      forget_leader();
    } else {
      outcome_ = error;
    }
  }

  void receive(Message& message) {
    std::optional<Note> note = take_note(message);
    const bool from_leader = message.from.world_name() == name_;
    if (!note && from_leader) {
      throw Exception({Errc::incompatible, name_, 0, "its host is not a pool of this version"});
    }
    if (note && note->kind == Kind::run) return enqueue(std::move(*note), std::move(message));
    if (!from_leader) return;
    if (note->kind == Kind::welcome) return greet(message, note->number);
    if (note->kind == Kind::drop) return drop(note->id);
    if (note->kind == Kind::dismiss) outcome_.emplace();

    const std::lock_guard lock(mutex_);
    if (note->kind == Kind::link) {
      links_[note->id] = {join(link_prefix(note->id) + std::to_string(id_), message.metadata)};
    } else if (note->kind == Kind::unlink && links_.contains(note->id)) {
      links_.extract(note->id).mapped().world.leave(brief_leave).detach();
    }
  }

  void greet(const Message& welcome, std::uint64_t stages) {
    if (stage_ >= stages) {
      throw Exception({Errc::invalid_argument, name_, 0,
                       "there is no stage " + std::to_string(stage_) +
                           ": the pool has stages 0 to " + std::to_string(stages - 1)});
    }
    id_ = random_id();
    if (stage_ != 0) {
      const std::string address = door_address(options_.world.advertise_address, welcome.metadata);
      // The old one goes last, so that a fixed port stays bound.
      std::exchange(door_, manager_->accept({link_prefix(id_) + "*", 2, address, options_.world}))
          .close();
    }
    const std::lock_guard lock(mutex_);
    if (draining_) return;
    leader_ = welcome.from;
    send(leader_, {Kind::ready, id_, stage_}, door_.address()).detach();
  }

  void forget_leader() {
    id_ = 0;
    jobs_.clear();
    early_drops_.clear();
    const std::lock_guard lock(mutex_);
    leader_ = {};
    for (const auto& [id, each] : std::exchange(links_, {})) each.world.leave(brief_leave).detach();
    if (draining_) outcome_.emplace();
  }

  void enqueue(Note note, Message input) {
    const bool meant_for_this_session = stage_ < note.route.size() && note.route[stage_] == id_;
    if (!meant_for_this_session || std::erase(early_drops_, note.id) != 0) return;
    input.tag = note.number;
    jobs_.push_back({std::move(note), std::move(input)});
  }

  void drop(Id attempt) {
    const auto is_it = [&](const Job& job) { return job.note.id == attempt; };
    // It may still be on its way from the previous stage.
    if (std::erase_if(jobs_, is_it) == 0 && stage_ != 0) early_drops_.push_back(attempt);
    if (early_drops_.size() > max_early_drops) early_drops_.pop_front();
    send(leader_, {Kind::dropped, attempt}).detach();
  }

  void run_job(const Handler& handler) {
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    Message output;
    try {
      output = handler(std::move(job.input));
    } catch (const std::exception& thrown) {
      return report_failure(leader_, job.note.id, Errc::handler_failed, thrown.what());
    } catch (...) {
      // The unwinding of pthread_exit has no exception_ptr, and must go on.
      if (!std::current_exception()) throw;
      return report_failure(leader_, job.note.id, Errc::handler_failed,
                            "the handler threw something that is not a std::exception");
    }
    pass_on(std::move(job.note), std::move(output));
  }

  void pass_on(Note note, Message output) {
    const bool last = stage_ + 1 == note.route.size();
    const Peer next = last ? leader_ : peer_of(note.route[stage_ + 1]);
    if (!next) return send(leader_, {Kind::dropped, note.id}).detach();
    note.kind = last ? Kind::result : Kind::run;
    note.number = output.tag;
    Work<void> sent = send(next, note, std::move(output.metadata), output.tensors, stream_);

    // Not before the send has ended, so that a hung kernel counts against this replica.
    auto report = [weak = weak_from_this(), leader = leader_, next,
                   id = note.id](const Result<void>& result) {
      if (!result && !is_loss(result.error())) {
        return report_failure(leader, id, result.error().code,
                              "the handler's output was refused: " + result.error().cause);
      }
      if (next == leader) return;
      if (const auto self = weak.lock(); self && !result) self->unlink(next, result.error());
      send(leader, {result ? Kind::passed : Kind::dropped, id}).detach();
    };
    if (sent.done()) return report(sent.wait());
    sent.on_done(std::move(report));
  }

  Peer peer_of(Id replica) {
    const std::lock_guard lock(mutex_);
    const auto found = links_.find(replica);
    return found != links_.end() ? found->second.peer : Peer();
  }

  ReplicaOptions options_;
  std::size_t stage_ = 0;
  const std::string name_ = std::string(replica_prefix) + std::to_string(random_id());
  std::optional<WorldManager> manager_;

  // These belong to the thread that runs it.
  Work<Message> next_;
  Stream stream_;
  Id id_ = 0;
  Acceptor door_;
  std::deque<Job> jobs_;
  std::deque<Id> early_drops_;
  std::optional<Result<void>> outcome_;

  std::mutex mutex_;
  /// Only the running thread changes it, so that one may read it without the lock.
  Peer leader_;
  std::map<Id, Link> links_;
  bool draining_ = false;
};

}  // namespace serving

Replica::Replica(ReplicaOptions options)
    : server_(std::make_shared<serving::Server>(std::move(options))) {
  server_->start();
}

Replica::~Replica() { close(); }

Result<void> Replica::run(const Handler& handler) {
  Result<bool> more = run_for(handler, Duration::max());
  if (!more) return std::move(more).error();
  return {};
}

Result<bool> Replica::run_for(const Handler& handler, Duration timeout) {
  return server_->run_for(handler, timeout);
}

void Replica::use_stream(Stream stream) noexcept { server_->use_stream(stream); }
void Replica::drain() { server_->drain(); }
void Replica::close() noexcept { server_->close(); }

Result<void> serve(std::string address, const Handler& handler, int stage) {
  return Replica({.address = std::move(address), .stage = stage}).run(handler);
}

}  // namespace manyworld
