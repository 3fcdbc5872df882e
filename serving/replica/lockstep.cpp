// A turn on rank 0 and on the other ranks, and the bytes of turns and reports.
#include "replica/lockstep.hpp"

#include <algorithm>
#include <array>

#include "fields.hpp"
#include "manyworld/disconnect.hpp"
#include "trailer.hpp"

namespace manyworld::serving {
namespace {

constexpr Tag turn_tag = tag_of(GroupTag::turn);
constexpr std::size_t comparison_words = 7;
/// A rank's causes for all requests of a batch together.
constexpr std::size_t max_report_bytes = std::size_t{256} << 10U;

/// `Codec` is a FieldWriter with const arguments, or a FieldReader.
template <class Codec, class AnyItem>
void code_item(Codec& codec, AnyItem& item) {
  using Base = std::conditional_t<std::is_const_v<AnyItem>, const Message, Message>;
  auto& request = item.request;
  codec(item.job, item.state, static_cast<Base&>(request), request.params, request.id,
        request.attempt, request.replaying, request.delivered);
}

template <class Codec, class AnyReport>
void code_report(Codec& codec, AnyReport& report) {
  codec(report.stuck, report.failed_first, report.out_of_step, report.kinds, report.causes);
}

std::optional<Turn> turn_in(const Message& message) {
  Turn turn;
  std::vector<Id> jobs;
  FieldReader reader(message.metadata, message.tensors);
  reader(turn.closed_generators, turn.freed_states, turn.advanced, jobs);
  turn.items.resize(jobs.size());
  for (Turn::Item& item : turn.items) code_item(reader, item);
  if (!reader.read_all()) return {};
  return turn;
}

std::vector<Id> jobs_of(const Turn& turn) {
  if (turn.advanced != 0) return {turn.advanced};
  std::vector<Id> jobs;
  jobs.reserve(turn.items.size());
  for (const Turn::Item& item : turn.items) jobs.push_back(item.job);
  return jobs;
}

void send_report(const Peer& to, const RankReport& report) {
  FieldWriter writer;
  code_report(writer, report);
  to.send({}, {.tag = turn_tag, .metadata = std::move(writer.bytes)}).detach();
}

/// Whether a collective failed because of what a rank's program did.
bool is_programs_doing(const Error& error) {
  return error.code == Errc::mismatch || error.code == Errc::cancelled ||
         error.code == Errc::timeout;
}

}  // namespace

bool Lockstep::lead(const Program& program, Turn& turn, std::vector<Progress>& results) {
  const std::size_t count = jobs_of(turn).size();
  const std::optional<Roster> roster = group_.roster(true);
  bool stands = false;
  try {
    stands = roster && lead_turn(*roster, program, turn, results);
  } catch (const std::bad_alloc&) {
    group_.lose("rank 0 has no memory");
    throw;
  }
  group_.rest();
  if (!stands) results.assign(count, Progress{Progress::Kind::failed});
  return stands;
}

bool Lockstep::lead_turn(const Roster& roster, const Program& program, Turn& turn,
                         std::vector<Progress>& results) {
  {
    const std::lock_guard lock(reports_mutex_);
    reports_.clear();
  }
  if (const std::vector<Error> errors = send_turn(roster, turn); !errors.empty()) {
    return fail_unsent(roster, program, turn, errors, results);
  }
  Run run = execute(roster, program, turn, results);
  if (run.comparison) group_.await(run.comparison->work, roster);
  if (concludes_well(program, run)) return true;

  const std::lock_guard lock(reports_mutex_);
  if (!collect_reports(roster)) return false;
  reports_[0] = std::move(run.report);
  apply_verdict(reports_, results);
  if (std::ranges::any_of(reports_, &RankReport::stuck)) {
    // Quietly, so that the pool gets the failures before the replica leaves it.
    group_.lose("a rank's handler waits for a message that will not come", true);
  }
  group_.mend();
  return true;
}

std::vector<Error> Lockstep::send_turn(const Roster& roster, const Turn& turn) {
  FieldWriter writer;
  writer(turn.closed_generators, turn.freed_states, turn.advanced,
         turn.advanced != 0 ? std::vector<Id>() : jobs_of(turn));
  for (const Turn::Item& item : turn.items) code_item(writer, item);
  const SendOptions options{.tag = turn_tag, .metadata = std::move(writer.bytes)};
  std::vector<Work<void>> sends;
  for (const Peer& peer : roster.peers) {
    if (peer) sends.push_back(peer.send(writer.tensors, options));
  }
  // All must have ended before the handler may change its inputs.
  std::vector<Error> errors;
  for (Work<void>& sent : sends) {
    group_.await(sent, roster);
    if (Result<void> result = sent.wait(); !result) errors.push_back(std::move(result).error());
  }
  return errors;
}

bool Lockstep::fail_unsent(const Roster& roster, const Program& program, Turn& turn,
                           const std::vector<Error>& errors, std::vector<Progress>& results) {
  if (!group_.holds(roster)) return false;
  const std::string cause = "the group's world refused the request: " + errors[0].cause;
  const auto is_refusal = [](const Error& error) {
    return error.code == Errc::too_large || error.code == Errc::invalid_argument;
  };
  const std::size_t count = turn.items.size();
  if (count == 0 || !std::ranges::all_of(errors, is_refusal)) {
    group_.lose(cause);
    return false;
  }
  if (errors.size() + 1 == roster.peers.size()) {
    // No rank has heard of it, so only its freeing is left to do.
    turn.items.clear();
    if (!lead_turn(roster, program, turn, results)) return false;
  } else {
    group_.lose(cause, true);
  }
  results.assign(
      count,
      Progress::failure(count > 1 ? Progress::Kind::batch_failed : Progress::Kind::failed, cause));
  return true;
}

bool Lockstep::collect_reports(const Roster& roster) {
  if (!reports_.empty()) return true;
  if (!group_.holds(roster)) return false;
  std::vector<RankReport> reports(roster.peers.size());
  for (std::size_t rank = 1; rank < reports.size(); ++rank) {
    Work<Message> next = roster.peers[rank].recv({.tag = turn_tag});
    group_.await(next, roster);
    const Result<Message> message = next.wait();
    FieldReader reader(message ? std::string_view(message->metadata) : "", {});
    code_report(reader, reports[rank]);
    if (reader.read_all() && reports[rank].kinds.size() == reports[rank].causes.size()) continue;
    if (group_.holds(roster)) group_.lose("rank " + std::to_string(rank) + " made no report");
    return false;
  }
  reports_ = std::move(reports);
  return true;
}

void Lockstep::follow(const Program& program, TimePoint until) {
  try {
    follow_turn(program, until);
  } catch (const std::bad_alloc&) {
    group_.lose("rank " + std::to_string(group_.world().rank()) + " has no memory");
    throw;
  }
}

void Lockstep::follow_turn(const Program& program, TimePoint until) {
  if (!unfinished_) {
    const std::optional<Roster> roster = group_.roster(false);
    if (!roster) return;
    if (!next_turn_.valid()) next_turn_ = roster->peers[0].recv({.tag = turn_tag});
    if (!group_.await(next_turn_, *roster, until, true)) return;
    const Result<Message> message = std::exchange(next_turn_, {}).wait();
    if (!message && message.error().code == Errc::cancelled) return;
    std::optional<Turn> turn = message ? turn_in(*message) : std::nullopt;
    if (!turn) return group_.lose(message ? "rank 0 sent no turn" : message.error().cause);
    if (!group_.roster(true)) return;
    std::vector<Progress> results;
    unfinished_ = execute(*roster, program, *turn, results);
  }
  Run& run = *unfinished_;
  if (run.comparison && !group_.await(run.comparison->work, run.roster, until)) return;
  if (!concludes_well(program, run) && group_.holds(run.roster)) {
    send_report(run.roster.peers[0], run.report);
    group_.mend();
  }
  unfinished_.reset();
  group_.rest();
}

void Lockstep::align_requests(Turn& turn) {
  for (const Id job : turn.closed_generators) {
    if (const auto flag = cancel_flags_.extract(job)) *flag.mapped() = true;
  }
  for (Turn::Item& item : turn.items) {
    // The ranks would see a deadline pass, or a cancel arrive, at different points of their work.
    item.request.deadline.reset();
    item.request.cancel_flag = cancel_flags_[item.job] = std::make_shared<std::atomic<bool>>();
  }
}

Lockstep::Run Lockstep::execute(const Roster& roster, const Program& program, Turn& turn,
                                std::vector<Progress>& results) {
  Run run{roster, jobs_of(turn)};
  align_requests(turn);
  {
    struct Edge {
      ~Edge() { ++edges; }
      std::atomic<std::uint64_t>& edges;
    };
    ++handler_edges_;
    const Edge edge{handler_edges_};
    executor_.run(program, turn, results);
  }
  conversations_ = executor_.states();

  RankReport& report = run.report;
  std::string kinds;
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Progress::Kind kind = results[i].kind;
    if (kind != Progress::Kind::generator && kind != Progress::Kind::output)
      cancel_flags_.erase(run.jobs[i]);
    kinds += static_cast<char>(kind);
    report.kinds.push_back(kind);
    report.causes.push_back(results[i].message.metadata.substr(
        0, is_failure(kind) ? std::min(max_cause_bytes, max_report_bytes / results.size()) : 0));
  }
  const auto failures = std::ranges::count_if(report.kinds, is_failure);
  report.failed_first = failures != 0 && group_.world().status().collectives_reason.empty();
  if ((failures != 0 && failures == std::ssize(results)) || !group_.holds(roster)) {
    report.out_of_step = "its handler failed";
    return run;
  }
  const std::uint64_t digest = digest_of(kinds);
  run.comparison.emplace(group_.world(),
                         std::array<std::uint64_t, comparison_words>{digest, ~digest});
  return run;
}

bool Lockstep::concludes_well(const Program& program, Run& run) {
  if (run.comparison) {
    const Result<void> compared = run.comparison->work.wait();
    if (compared && run.comparison->is_unanimous()) return true;
    if (!compared) run.report.out_of_step = compared.error().cause;
    if (!compared && !is_programs_doing(compared.error()) && group_.holds(run.roster)) {
      group_.lose(compared.error().cause);
    }
  }
  if (!group_.holds(run.roster)) return false;
  group_.interrupt();
  Turn closing{.closed_generators = run.jobs};
  std::vector<Progress> none;
  align_requests(closing);
  executor_.run(program, closing, none);
  return false;
}

void Lockstep::reset() {
  next_turn_ = {};
  unfinished_.reset();
  group_.rest();
  for (const auto& [job, flag] : std::exchange(cancel_flags_, {})) *flag = true;
  executor_.clear();
  conversations_ = 0;
}

void Lockstep::watch() {
  const std::uint64_t edges = handler_edges_;
  const World& world = group_.world();
  const bool is_doomed = edges % 2 == 1 && !world.status().collectives_reason.empty();
  const std::vector<int> ranks = is_doomed ? group_.ranks_awaited_by_program() : std::vector<int>();
  const std::uint64_t before = std::exchange(seen_waiting_, ranks.empty() ? 0 : edges);
  if (ranks.empty() || before != edges || handler_edges_ != edges) return;

  const std::optional<Roster> roster = group_.roster(true);
  if (!roster) {
    for (const int rank : ranks) disconnect(world.peer(rank), "the replica's group has broken up");
  } else if (group_.leads()) {
    // The rank that it waits for may be frozen. Once all have reported, none is.
    const std::lock_guard lock(reports_mutex_);
    if (handler_edges_ == edges && collect_reports(*roster) && handler_edges_ == edges) {
      group_.lose("rank 0's handler waits for a message that will not come", true);
    }
  } else if (std::exchange(told_stuck_, edges) != edges) {
    send_report(roster->peers[0], {.stuck = true});
  }
}

void Lockstep::describe(ReplicaActivity& activity) const noexcept {
  activity.conversations = conversations_;
  activity.running = handler_edges_ % 2;
}

}  // namespace manyworld::serving
