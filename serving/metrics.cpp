// Renders a pool's status and a replica's as metrics.
#include "metrics.hpp"

#include <algorithm>
#include <functional>
#include <iterator>

#include "manyworld/detail/metrics_text.hpp"
#include "manyworld/detail/serving_worlds.hpp"
#include "manyworld/metrics.hpp"

namespace manyworld::serving {
namespace {

using detail::MetricsText;

/// A histogram's bounds are 2^first to 2^last.
struct BucketRange {
  std::size_t first;
  std::size_t last;
  bool microseconds;

  [[nodiscard]] std::string text_of(std::uint64_t value) const {
    return microseconds ? MetricsText::seconds(value * 1000) : std::to_string(value);
  }
};
constexpr BucketRange time_buckets{4, 28, true};
constexpr BucketRange size_buckets{0, 10, false};

/// Writes families that have a sample for each of some things, such as models or stages.
template <class Thing>
class Families {
 public:
  Families(MetricsText& text, std::string_view prefix) : text_(text), prefix_(prefix) {}

  void add(std::string labels, const Thing& thing) {
    things_.emplace_back(std::move(labels), &thing);
  }

  /// `value_of` is a function of a Thing, or a pointer to its member.
  template <class F>
  void number(const std::string& name, std::string_view help, F value_of) {
    text_.family(prefix_ + name, help);
    for (const auto& [labels, thing] : things_) text_.sample(labels, std::invoke(value_of, *thing));
  }

  /// `values_of` gives a map from the values of the further label `by`.
  template <class F>
  void numbers(const std::string& name, std::string_view help, std::string_view by, F values_of) {
    text_.family(prefix_ + name, help);
    for (const auto& [labels, thing] : things_) {
      for (const auto& [key, value] : values_of(*thing)) {
        text_.sample(labels + "," + MetricsText::label(by, key), value);
      }
    }
  }

  template <class F>
  void histogram(const std::string& name, std::string_view help, BucketRange range, F values_of) {
    text_.family(prefix_ + name, help, "histogram");
    for (const auto& [labels, thing] : things_) {
      const Distribution& values = std::invoke(values_of, *thing);
      std::uint64_t count = 0;
      for (std::size_t i = 0; i < values.counts.size(); ++i) {
        count += values.counts[i];
        if (i < range.first || i > range.last) continue;
        text_.sample(labels + ",le=\"" + range.text_of(1ULL << i) + "\"", count, "_bucket");
      }
      text_.sample(labels + ",le=\"+Inf\"", count, "_bucket");
      text_.sample(labels, range.text_of(values.sum), "_sum");
      text_.sample(labels, count, "_count");
    }
  }

 private:
  MetricsText& text_;
  std::string prefix_;
  std::vector<std::pair<std::string, const Thing*>> things_;
};

using CountsByLabel = std::map<std::string, std::uint64_t>;

std::string stage_labels(std::string_view model, std::size_t stage) {
  return MetricsText::label("model", model) + ",stage=\"" + std::to_string(stage) + "\"";
}

/// The usual outcomes start at zero, since Prometheus sees no increase in a series's first sample.
CountsByLabel outcomes_of(const ModelStatus& model) {
  CountsByLabel counts = model.requests;
  counts.try_emplace("ok");
  for (const Errc code :
       {Errc::timeout, Errc::cancelled, Errc::closed, Errc::peer_lost, Errc::queue_full,
        Errc::handler_failed, Errc::too_many_attempts, Errc::conversation_lost}) {
    counts.try_emplace(std::string(to_string(code)));
  }
  return counts;
}

/// For what has `handlers`.
template <class Thing>
void write_handlers(Families<Thing>& families) {
  families.numbers(
      "handled_total", "Requests that a handler has finished.", "outcome", [](const Thing& thing) {
        return CountsByLabel{{"ok", thing.handlers.served}, {"failed", thing.handlers.failed}};
      });
  families.histogram("batch_size", "Requests in one call of a handler.", size_buckets,
                     [](const Thing& thing) { return thing.handlers.batch_size; });
  families.histogram("handler_seconds", "The time of one call of a handler.", time_buckets,
                     [](const Thing& thing) { return thing.handlers.handler_microseconds; });
}

void write_models(MetricsText& text, const PoolStatus& pool) {
  Families<ModelStatus> models(text, "pool_");
  for (const ModelStatus& model : pool.models) {
    models.add(MetricsText::label("model", model.name), model);
  }
  models.number("model_ready", "1 while the model's requests can be served.",
                [](const ModelStatus& model) { return model.not_ready.empty(); });
  models.number("queued_requests", "Requests that wait at the leader.", &ModelStatus::queued);
  models.number("in_flight_requests", "Requests that have left the leader and not ended.",
                &ModelStatus::in_flight);
  models.numbers("requests_total", "Requests that have ended.", "outcome", outcomes_of);
  models.number("retries_total", "Times that a request was sent again.", &ModelStatus::retries);
  models.number("replays_total", "Times that a conversation's state was rebuilt.",
                &ModelStatus::replays);
  models.histogram("queue_seconds", "From a request's start until it first leaves the leader.",
                   time_buckets, &ModelStatus::queue_microseconds);
  models.histogram("first_output_seconds", "From a request's start until its first output.",
                   time_buckets, &ModelStatus::first_output_microseconds);
}

/// A stage's totals, with sums over the replicas that it has now.
struct StageFigures : StageStatus {
  std::uint64_t draining = 0;
  std::uint64_t out = 0;
  std::uint64_t conversations = 0;
};

void write_stages(MetricsText& text, const PoolStatus& pool) {
  std::map<std::pair<std::string_view, std::size_t>, StageFigures> figures;
  for (const ModelStatus& model : pool.models) {
    for (std::size_t i = 0; i < model.stages.size(); ++i)
      figures[{model.name, i}] = {model.stages[i]};
  }
  for (const ReplicaStatus& replica : pool.replicas) {
    StageFigures& stage = figures[{replica.model, replica.stage}];
    stage.draining += replica.draining ? 1 : 0;
    stage.out += replica.out && !replica.draining ? 1 : 0;
    stage.conversations += replica.conversations;
  }

  Families<StageFigures> stages(text, "pool_");
  for (const auto& [key, stage] : figures) stages.add(stage_labels(key.first, key.second), stage);
  stages.numbers("replicas", "Connected replicas. Only those that are ready take requests.",
                 "state", [](const StageFigures& stage) {
                   return CountsByLabel{
                       {"ready", stage.replicas}, {"draining", stage.draining}, {"out", stage.out}};
                 });
  stages.number("replicas_lost_total", "Replicas that died, froze, were cut off or were evicted.",
                &StageFigures::replicas_lost);
  stages.number("pinned_conversations", "Conversations whose state the stage's replicas hold.",
                &StageFigures::conversations);
  write_handlers(stages);
}

bool is_serving_world(const WorldStatus& world) {
  return world.name.starts_with(detail::replica_world_prefix) || detail::is_link_world(world.name);
}

/// Gauges only: a sum of counters would fall whenever a replica goes.
void write_connections(MetricsText& text, const ManagerStatus& manager) {
  std::map<Route, std::uint64_t> links{{Route::shm, 0}, {Route::tcp, 0}};
  std::uint64_t pending_sends = 0;
  std::uint64_t unread_bytes = 0;
  for (const WorldStatus& world : manager.worlds) {
    if (!is_serving_world(world)) continue;
    for (const PeerStatus& peer : world.peers) {
      if (peer.connected) ++links[peer.link];
      pending_sends += peer.pending_sends;
      unread_bytes += peer.queued_bytes;
    }
  }
  text.family("serving_connections", "Sessions with leaders and replicas.");
  for (const auto& [link, count] : links) {
    text.sample(MetricsText::label("link", to_string(link)), count);
  }
  text.family("serving_pending_sends", "Sends to leaders and replicas that have not ended.");
  text.sample("", pending_sends);
  text.family("serving_unread_bytes", "The memory of their messages that have not been read yet.");
  text.sample("", unread_bytes);
}

std::string finish_page(MetricsText& text, const ManagerStatus& manager) {
  write_connections(text, manager);
  ManagerStatus others{.not_ready = manager.not_ready};
  std::ranges::remove_copy_if(manager.worlds, std::back_inserter(others.worlds), is_serving_world);
  return text.take() + to_prometheus(others);
}

}  // namespace

std::string metrics_page(const PoolStatus& pool, const ManagerStatus& manager) {
  MetricsText text;
  Families<PoolStatus> whole(text, "pool_");
  whole.add("", pool);
  whole.number("ready", "1 while /readyz answers 200.",
               [](const PoolStatus& status) { return status.not_ready.empty(); });
  whole.number("conversations", "Open conversations.", &PoolStatus::conversations);
  whole.number("unread_errors_total", "Requests that failed although nobody read their error.",
               &PoolStatus::unread_errors);
  write_models(text, pool);
  write_stages(text, pool);
  return finish_page(text, manager);
}

std::string metrics_page(const ReplicaActivity& replica, const ManagerStatus& manager) {
  MetricsText text;
  const std::string labels = stage_labels(replica.model, static_cast<std::size_t>(replica.stage));
  text.family("replica_info", "Always 1. The labels describe this replica.");
  text.sample(labels + "," + MetricsText::label("version", replica.version), 1);

  Families<ReplicaActivity> own(text, "replica_");
  own.add(labels, replica);
  own.number("ready", "1 while /readyz answers 200.",
             [](const ReplicaActivity& activity) { return activity.not_ready.empty(); });
  own.number("leaders", "The leaders that it serves.", &ReplicaActivity::leaders);
  own.number("queued_requests", "Requests that wait for the handler.", &ReplicaActivity::queued);
  own.number("running_requests", "Requests that have begun.", &ReplicaActivity::running);
  own.number("conversations", "Conversations whose state it holds.",
             &ReplicaActivity::conversations);
  own.histogram("queue_seconds", "From a request's arrival until its handler begins.", time_buckets,
                &ReplicaActivity::queue_microseconds);
  write_handlers(own);
  return finish_page(text, manager);
}

}  // namespace manyworld::serving
