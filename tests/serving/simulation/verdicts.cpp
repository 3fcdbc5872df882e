// Whether a route, an answer or an error is one that the manual allows.
#include "serving/simulation/leader.hpp"
#include "serving/simulation/replica.hpp"

namespace manyworld::serving::sim {

void SimulatedLeader::note_loss(Id replica) {
  for (const auto& [id, request] : pending_) {
    scene_.requests.at(id).losses += static_cast<int>(std::ranges::count(request.route, replica));
  }
  for (const auto& [id, route] : pins_) {
    scene_.conversations.at(id).disturbed |= std::ranges::count(route, replica) != 0;
  }
}

void SimulatedLeader::note_route(Id request, const RouteIds& route) {
  const Submission& submission = scene_.requests.at(request).submission;
  require(route.size() == scene_.plan.settings.stages, "a route has all stages");
  for (std::size_t stage = 0; stage < route.size(); ++stage) {
    const ReplicaTraits& traits = scene_.replicas.at(route[stage])->traits();
    require(traits.stage == stage && traits.model == submission.model &&
                traits.version == scene_.replicas.at(route[0])->traits().version,
            "a route mixes no models and no versions");
  }
  pending_.at(request).route = route;
  if (submission.conversation != 0) pins_[submission.conversation] = route;
}

void SimulatedLeader::check_answer(Id request, const std::string& text) {
  std::string expected = pending_.at(request).input;
  if (const Id id = scene_.requests.at(request).submission.conversation) {
    ConversationRecord& conversation = scene_.conversations.at(id);
    for (auto earlier = pending_.begin(); earlier->first != request; ++earlier) {
      require(scene_.requests.at(earlier->first).submission.conversation != id,
              "steps succeed in order");
    }
    require(scene_.plan.tight || !pending_.at(request).behind_failure,
            "a step fails if it was queued behind one that did");
    conversation.accepted += expected;
    const auto steps = static_cast<std::size_t>(std::ranges::count(conversation.accepted, ','));
    conversation.fragile |= steps * message_bytes > conversation.settings.max_replay_bytes;
    for (std::size_t stage = 0; stage < scene_.plan.settings.stages; ++stage) {
      expected += '|' + conversation.accepted;
    }
  }
  require(text == expected, "each stage's state is that of the steps that succeeded");
}

bool SimulatedLeader::may_not_resume(Id id) const {
  const Pending& request = pending_.at(id);
  const Submission& submission = scene_.requests.at(id).submission;
  if (request.outputs.empty()) return false;
  if (!request.maker.resumable ||
      request.outputs.size() * message_bytes > submission.max_delivered_bytes) {
    return true;
  }
  return !dispatcher_.fleet().has_route(submission.model, [&](const KnownReplica& replica) {
    return replica.version == request.maker.version &&
           (replica.resumable || replica.stage + 1 != scene_.plan.settings.stages);
  });
}

bool SimulatedLeader::is_deserved(Id id, const Error& error) const {
  const Plan& plan = scene_.plan;
  const Pending& request = pending_.at(id);
  const RequestRecord& record = scene_.requests.at(id);
  const Submission& submission = record.submission;
  const bool cut_off = record.losses + record.unhealthy_replicas != 0;
  switch (error.code) {
    case Errc::cancelled:
      return request.behind_failure;
    case Errc::queue_full:
      return plan.tight && request.route.empty();
    case Errc::handler_failed:
      return record.threw || record.unhealthy_replicas >= plan.settings.max_attempts ||
             (!submission.retry && (record.batch_failed || record.unhealthy_replicas != 0));
    case Errc::timeout:
      return scene_.now() >= submission.deadline || record.hung ||
             (request.outputs.size() > request.read &&
              scene_.now() - request.last_read_at >= plan.settings.idle_timeout);
    case Errc::peer_lost:
      return cut_off && (!submission.retry || may_not_resume(id));
    case Errc::too_many_attempts:
      return record.losses >= plan.settings.max_attempts &&
             (record.nature == RequestRecord::Nature::kills || !plan.spares_replicas() ||
              plan.fickle_callers || plan.settings.max_attempts == 1);
    case Errc::conversation_lost: {
      const ConversationRecord& conversation = scene_.conversations.at(submission.conversation);
      if (error.cause.find("in its replay") != std::string::npos) return conversation.disturbed;
      return conversation.fragile && (conversation.disturbed || plan.fickle_callers || cut_off ||
                                      record.batch_failed || record.threw);
    }
    default:
      return false;
  }
}

}  // namespace manyworld::serving::sim
