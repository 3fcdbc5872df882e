// Family: an original world and those that are shrunk from it. It binds their one Agreement to
// their sessions, and opens and closes the shrunk ones.
//
// `calls_` is taken before any world's mutex. `mutex_` is taken after a world's and its
// collectives', and before any slot's.
#pragma once

#include "core/operation.hpp"
#include "manyworld/world.hpp"
#include "worlds/collectives/link_group.hpp"
#include "worlds/shrink/shrink_errors.hpp"

namespace manyworld::detail {

class Family;

/// One world of a family, which owns it. The family's mutex guards the last three fields.
struct Branch {
  std::shared_ptr<Family> family;
  /// Null for the original.
  SharedLineup lineup{};
  /// For each of its ranks, that member's rank in the original.
  std::vector<int> original_ranks{};
  /// These two are set as the world is made, which for a shrunk one is under the family's `calls_`.
  std::weak_ptr<WorldImpl> world{};
  std::shared_ptr<const Context> context{};

  /// By rank in the original.
  SessionsByRank sessions{};
  std::optional<Error> closed{};
  std::vector<int> parent_ranks{};
};

class Family : public std::enable_shared_from_this<Family> {
 public:
  /// The branch of a world that was joined or accepted, in a family of its own.
  static std::shared_ptr<Branch> found(const WorldOptions& options,
                                       std::uint64_t incarnation) MW_NOT_SHARED_YET;
  Family(const WorldOptions& options, std::uint64_t incarnation);

  Work<World> shrink(const std::shared_ptr<Branch>& branch, const ShrinkOptions& options)
      MW_EXCLUDES(calls_) MW_EXCLUDES(mutex_);
  /// Ends any shrink, and in the original also the shrunk world. Then runs `ask_gate`.
  Work<void> regroup(const Branch& branch, const std::function<Work<void>()>& ask_gate)
      MW_EXCLUDES(calls_) MW_EXCLUDES(mutex_);
  [[nodiscard]] std::vector<int> parent_ranks(const Branch& branch) MW_EXCLUDES(mutex_);

  // For each world, with its own ranks.

  void on_joined(Branch& branch, const std::shared_ptr<Session>& session) MW_EXCLUDES(mutex_);
  void on_parted(Branch& branch, int rank) MW_EXCLUDES(mutex_);
  /// False if the note breaks the protocol.
  bool on_note(const Branch& branch, int rank, ConstBytes bytes) MW_EXCLUDES(mutex_);
  void on_epoch(const Branch& branch) MW_EXCLUDES(mutex_);
  void on_closing(Branch& branch, const Error& error) MW_EXCLUDES(mutex_);

 private:
  class Op;
  /// The shrink that is pending.
  struct Call {
    Ref<Op> op;
    std::shared_ptr<Branch> branch;
    ShrinkTerms terms;
    std::optional<Duration> timeout;
    TimePoint deadline = never;
    /// When it fails, if it is short of ranks until then.
    TimePoint patience_ends = never;
    /// It is to fail with this.
    std::optional<Error> failure{};
    std::unique_ptr<Timer> timer{};
  };
  /// What `review` does once it has let go of the mutex, in this order.
  struct Chores {
    std::vector<std::pair<std::shared_ptr<Branch>, Error>> to_close;
    std::shared_ptr<Branch> to_open;
    std::shared_ptr<Branch> parent;
    std::string host_address;
    Ref<Op> op;
    std::optional<Error> failure;
  };

  void cancel(const Op& op) MW_EXCLUDES(calls_) MW_EXCLUDES(mutex_);
  void on_review_due() MW_EXCLUDES(calls_) MW_EXCLUDES(mutex_);
  /// Brings the worlds and the call into line with the agreement.
  void review() MW_REQUIRES(calls_) MW_EXCLUDES(mutex_);
  void open(const Chores& chores) MW_REQUIRES(calls_) MW_EXCLUDES(mutex_);

  void begin_call(const std::shared_ptr<Branch>& branch, Op& op, ShrinkTerms terms,
                  std::optional<Duration> timeout) MW_REQUIRES(mutex_);
  /// Does nothing unless a call is pending.
  void fail_call(Error error) MW_REQUIRES(mutex_);
  void check_limits() MW_REQUIRES(mutex_);
  void plan_worlds(Chores& chores) MW_REQUIRES(mutex_);
  void plan_outcome(Chores& chores) MW_REQUIRES(mutex_);
  /// Follows each input to the agreement, unless `review` does.
  void after_input() MW_REQUIRES(mutex_);
  void send_notes() MW_REQUIRES(mutex_);

  [[nodiscard]] std::shared_ptr<Branch> make_branch(SharedLineup lineup);
  [[nodiscard]] ShrinkErrors errors_of(const Branch& branch) const {
    return {*branch.context, branch.original_ranks, size_};
  }

  const std::string name_;
  const int rank_;
  const int size_;

  /// Keeps `shrink`, `regroup` and `review` apart, since each works on several worlds in turn.
  Mutex calls_;
  Mutex mutex_;
  Agreement agreement_ MW_GUARDED_BY(mutex_);
  std::weak_ptr<Branch> original_ MW_GUARDED_BY(mutex_);
  /// As in the agreement, after a review. A branch owns the family, so it is dropped as it closes.
  std::shared_ptr<Branch> joined_ MW_GUARDED_BY(mutex_);
  std::shared_ptr<Branch> candidate_ MW_GUARDED_BY(mutex_);
  std::unique_ptr<Call> call_ MW_GUARDED_BY(mutex_);
  bool review_posted_ MW_GUARDED_BY(mutex_) = false;
};

class Family::Op final : public PlainOperation<World> {
 public:
  explicit Op(const Branch& branch)
      : PlainOperation(branch.context->callbacks), family_(branch.family) {}

 private:
  void request_cancel() override {
    if (const auto family = family_.lock()) family->cancel(*this);
  }
  void abandon(bool /*detached*/) override { cancel(); }

  std::weak_ptr<Family> family_;
};

}  // namespace manyworld::detail
