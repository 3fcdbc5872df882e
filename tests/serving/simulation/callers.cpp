// Draws requests, generations and conversations, and how their callers behave.
#include "serving/simulation/callers.hpp"

namespace manyworld::serving::sim {

Callers::Callers(Scene& scene, SimulatedLeader& leader) : scene_(scene), leader_(leader) {
  Random& random = scene.random;
  // Some runs have only one or two kinds of work.
  const int kinds = random.between(1, 7);
  for (int left = random.between(4, 30); left > 0;) {
    const int kind = random.below(3);
    if ((kinds & (1 << kind)) == 0) continue;
    --left;
    const std::string& model = scene.plan.models[random.index_below(scene.plan.models.size())];
    scene.in(scene.plan.length * random.below(20) / 20, [this, kind, model] {
      if (kind == 0) submit(draw_request(model), {}, leader_.next_id());
      if (kind == 1) generate(model);
      if (kind == 2) converse(model);
    });
  }
}

RequestRecord Callers::draw_request(const std::string& model) {
  using Nature = RequestRecord::Nature;
  Random& random = scene_.random;
  const Plan& plan = scene_.plan;
  RequestRecord record{.submission = {.retry = !random.one_in(8), .model = model},
                       .harms = random.index_below(plan.settings.stages)};
  if (plan.bad_requests && random.one_in(8)) record.nature = Nature::throws;
  if (plan.hangs && random.one_in(40)) record.nature = Nature::hangs;
  if (plan.deadly_requests && random.one_in(25)) record.nature = Nature::kills;
  if (plan.fickle_callers && random.one_in(5)) {
    record.submission.timeout = random.spread(100us, 5s);
    record.submission.deadline = scene_.now() + record.submission.timeout;
  }
  return record;
}

void Callers::submit(RequestRecord record, SimulatedLeader::Caller caller, Id id) {
  if (scene_.plan.fickle_callers && scene_.random.one_in(6)) {
    scene_.in(scene_.random.spread(10us, 1s), [this, id] { leader_.cancel(id); });
  }
  leader_.submit(id, std::move(record), std::move(caller));
}

void Callers::generate(const std::string& model) {
  Random& random = scene_.random;
  RequestRecord record = draw_request(model);
  record.length = 1 + random.index_below(12);
  record.submission.max_unread = 1 + random.index_below(5);
  record.submission.max_delivered_bytes = message_bytes * (random.one_in(5) ? 4 : 100);

  const Id id = leader_.next_id();
  // The slowest reader takes longer than `handler_timeout` for an output.
  const Duration pace = random.among<Duration>({20us, 20us, 5ms, 200ms, 1500ms});
  const int reads = scene_.plan.fickle_callers && random.one_in(5) ? random.below(4) : 100;
  auto on_output = [this, id, pace, left = reads, free_at = TimePoint()]() mutable {
    if (left-- <= 0) return;
    free_at = std::max(free_at, scene_.now()) + scene_.random.spread(pace / 2, pace);
    scene_.at(free_at, [this, id] { leader_.read(id); });
  };
  submit(std::move(record), {.on_output = on_output}, id);
}

void Callers::converse(const std::string& model) {
  Random& random = scene_.random;
  const bool replay = !random.one_in(6);
  const Id id = leader_.open({.model = model,
                              .replay = replay,
                              .max_replay_bytes = message_bytes * (random.one_in(5) ? 3 : 100),
                              .compacts = replay && random.one_in(2)});
  take_steps(id, random.between(1, 8));
}

void Callers::take_steps(Id conversation, int left) {
  Random& random = scene_.random;
  const bool fickle = scene_.plan.fickle_callers;
  const int count = std::min(left, random.one_in(3) ? 3 : 1);
  left -= count;
  const auto go_on = [this, conversation, left, fickle] {
    const Duration pause = scene_.random.spread(10us, fickle ? 5s : 300ms);
    scene_.in(pause, [this, conversation, left] { take_steps(conversation, left); });
  };
  // It may close while its last steps are unfinished.
  const bool closes = left == 0 && (count == 0 || random.one_in(2));
  for (int step = 1; step <= count; ++step) {
    RequestRecord record = draw_request(scene_.conversations.at(conversation).settings.model);
    record.submission.conversation = conversation;
    record.submission.bytes = message_bytes;
    SimulatedLeader::Caller caller;
    if (step == count && !closes) caller.on_end = go_on;
    submit(std::move(record), std::move(caller), leader_.next_id());
  }
  if (closes) leader_.close(conversation);
}

}  // namespace manyworld::serving::sim
