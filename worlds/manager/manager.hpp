// The manager: it holds the worlds and acceptors, and decides whom their listeners admit.
//
// Its mutex is never held while a world's is taken.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "manyworld/manager.hpp"
#include "worlds/membership/world.hpp"

namespace manyworld::detail {

class AcceptorImpl {
 public:
  AcceptorImpl(std::weak_ptr<ManagerImpl> manager, std::string address)
      : manager_(std::move(manager)), address_(std::move(address)) {}

  [[nodiscard]] const std::string& address() const noexcept { return address_; }
  void close();

 private:
  std::weak_ptr<ManagerImpl> manager_;
  std::string address_;
};

class ManagerImpl final : public std::enable_shared_from_this<ManagerImpl>,
                          public AdmissionHandler {
 public:
  static std::shared_ptr<ManagerImpl> start(ManagerOptions options);

  [[nodiscard]] bool inherited() const noexcept { return origin_.inherited(); }

  std::shared_ptr<WorldImpl> join(const WorldOptions& options) MW_EXCLUDES(mutex_);
  std::shared_ptr<AcceptorImpl> accept(const AcceptOptions& options) MW_EXCLUDES(mutex_);
  void stop_accepting(const AcceptorImpl& handle) MW_EXCLUDES(mutex_);
  std::shared_ptr<WorldImpl> find(std::string_view name) MW_EXCLUDES(mutex_);
  [[nodiscard]] Inbox default_inbox() const;
  Work<Message> recv_any(const WaitOptions& options) const;
  std::shared_ptr<InboxImpl> make_inbox() MW_EXCLUDES(mutex_);
  ManagerStatus status() override MW_EXCLUDES(mutex_);
  void set_not_ready(std::string reason) MW_EXCLUDES(mutex_);
  void write_log(LogLevel level, std::string_view line) const { services_.log->write(level, line); }
  Result<void> close(std::optional<Duration> timeout, const std::function<bool()>& interrupted);
  /// Closes, and logs any error. For the destructor, which cannot return one.
  void close_and_log();

 private:
  using Inboxes = std::set<std::weak_ptr<InboxImpl>, std::owner_less<>>;

  /// The open worlds of one acceptor. It is guarded by the mutex.
  struct Accepted {
    std::size_t count = 0;
    DesertedWorlds deserted;
  };
  /// One `accept` call.
  struct AcceptRule {
    std::shared_ptr<AcceptorImpl> handle;
    std::string pattern;
    std::size_t max_worlds;
    WorldImpl::Plan plan;
    std::shared_ptr<Accepted> accepted = std::make_shared<Accepted>();
  };
  struct Entry {
    std::shared_ptr<WorldImpl> world;
    /// Null unless it counts towards an acceptor's `max_worlds`.
    std::shared_ptr<Accepted> accepted;
  };

  HelloReply evaluate_hello(const Hello& hello, const Endpoint& local) override MW_EXCLUDES(mutex_);
  std::optional<Refusal> check_room(const Hello& hello) override MW_EXCLUDES(mutex_);
  void admit(const Hello& hello, const Terms& terms, Connection connection) override
      MW_EXCLUDES(mutex_);
  void on_refused(const Hello& hello, const Refusal& refusal) override;
  std::vector<std::string> socket_directories() override MW_EXCLUDES(mutex_);

  /// Checks the options, loads the backend and listens. It may block.
  WorldImpl::Plan make_plan(const WorldOptions& options) MW_EXCLUDES(mutex_);
  std::shared_ptr<Listeners> open_listeners(const Settings& settings) const;
  void add_world(const std::shared_ptr<WorldImpl>& world) MW_EXCLUDES(mutex_);
  /// Frees the name of a world that has closed.
  void forget_world(const std::string& name) MW_EXCLUDES(mutex_);
  /// Takes the world out of its acceptor's count, if it is in one.
  static void stop_counting(const std::string& name, Entry& entry);
  void on_deserted(const std::string& name) MW_EXCLUDES(mutex_);
  /// Files the world by what is left in it now. Returns its acceptor's worlds, or null.
  std::shared_ptr<Accepted> review_remains(const std::string& name) MW_EXCLUDES(mutex_);
  /// Closes the deserted worlds that are too many, and with `needs_room` one in any case.
  void close_deserted(Accepted& accepted, bool needs_room) MW_EXCLUDES(mutex_);
  /// Logs it too, unless another was logged lately.
  Refusal refuse_as_busy(const Hello& hello, std::string reason);

  void require_open() const MW_REQUIRES(mutex_);
  void require_free(const std::string& name) const MW_REQUIRES(mutex_);
  const AcceptRule* accept_rule_for(const Hello& hello, const Endpoint& local) const
      MW_REQUIRES(mutex_);

  std::vector<std::shared_ptr<WorldImpl>> worlds() MW_EXCLUDES(mutex_);
  /// The two steps of closing. `leave_all` returns an error for each world that left with something
  /// unsent.
  std::vector<Error> leave_all(std::optional<TimePoint> deadline,
                               const std::function<bool()>& interrupted) MW_EXCLUDES(mutex_);
  void stop(std::optional<TimePoint> deadline) MW_EXCLUDES(mutex_);

  OriginProcess origin_;
  Services services_;
  std::shared_ptr<InboxImpl> inbox_;
  WarningLimit refusal_warnings_;

  Mutex mutex_;
  /// A `close` has begun, and one has finished.
  bool closed_ MW_GUARDED_BY(mutex_) = false;
  bool stopped_ MW_GUARDED_BY(mutex_) = false;
  std::map<std::string, Entry, std::less<>> worlds_ MW_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<AcceptRule>> accept_rules_ MW_GUARDED_BY(mutex_);
  Inboxes inboxes_ MW_GUARDED_BY(mutex_);
  /// At this size, the inboxes that are gone are taken out.
  std::size_t sweep_inboxes_at_ MW_GUARDED_BY(mutex_) = 0;
  std::set<std::string> socket_directories_ MW_GUARDED_BY(mutex_);
  std::string not_ready_ MW_GUARDED_BY(mutex_);
};

}  // namespace manyworld::detail
