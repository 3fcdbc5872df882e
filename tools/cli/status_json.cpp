// Writes a status as JSON, with the field names of manyworld/status.hpp.
#include <nlohmann/json.hpp>

#include "cli/status.hpp"

namespace manyworld::cli {
namespace {

using Json = nlohmann::ordered_json;

double seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

/// A string, since many readers of JSON round numbers above 2^53.
Json random_id(std::uint64_t id) { return std::to_string(id); }

Json json_of(const Histogram& histogram) {
  return {{"buckets", histogram.buckets}, {"sum_seconds", seconds(histogram.sum)}};
}

Json json_of(const Counters& counters) {
  Json bytes = Json::object();
  for (const auto& [route, some] : counters.bytes) {
    bytes[std::string(to_string(route))] = {{"sent", some.sent}, {"received", some.received}};
  }
  return {{"messages_sent", counters.messages_sent},
          {"messages_received", counters.messages_received},
          {"sessions", counters.sessions},
          {"losses", counters.losses},
          {"sends_refused", counters.sends_refused},
          {"sends_lost", counters.sends_lost},
          {"bytes", bytes}};
}

Json json_of(const PeerStatus& peer) {
  return {{"rank", peer.rank},
          {"connected", peer.connected},
          {"reason", peer.reason},
          {"incarnation", random_id(peer.incarnation)},
          {"pid", peer.pid},
          {"address", peer.address},
          {"link", to_string(peer.link)},
          {"route", to_string(peer.route)},
          {"route_reason", peer.route_reason},
          {"gpu_route", peer.gpu_route ? Json(to_string(*peer.gpu_route)) : Json()},
          {"gpu_route_reason", peer.gpu_route_reason},
          {"channels_connected", peer.channels_connected},
          {"death_watched", peer.death_watched},
          {"pending_sends", peer.pending_sends},
          {"pending_receives", peer.pending_receives},
          {"queued_messages", peer.queued_messages},
          {"queued_bytes", peer.queued_bytes},
          {"counters", json_of(peer.counters)},
          {"latencies",
           {{"small_send", json_of(peer.latencies.small_send)},
            {"large_send", json_of(peer.latencies.large_send)},
            {"delivery", json_of(peer.latencies.delivery)},
            {"recovery", json_of(peer.latencies.recovery)}}}};
}

Json json_of(const WorldStatus& world) {
  Json json{{"name", world.name},
            {"rank", world.rank},
            {"size", world.size},
            {"address", world.address},
            {"backend", to_string(world.backend)},
            {"timeout_seconds", seconds(world.timeout)},
            {"ready", world.ready},
            {"reason", world.reason},
            {"collectives_reason", world.collectives_reason},
            {"closed", nullptr},
            {"epoch", nullptr},
            {"peers", Json::array()}};
  if (world.closed) {
    json["closed"] = {{"code", to_string(world.closed->code)}, {"cause", world.closed->cause}};
  }
  if (world.epoch) {
    json["epoch"] = {{"host", random_id(world.epoch->host)}, {"counter", world.epoch->counter}};
  }
  for (const PeerStatus& peer : world.peers) json["peers"].push_back(json_of(peer));
  return json;
}

}  // namespace

std::string status_json(const ManagerStatus& status) {
  Json json{{"listeners", status.listeners},
            {"latency_bounds_us", Histogram::bounds_us},
            {"worlds", Json::array()}};
  for (const WorldStatus& world : status.worlds) json["worlds"].push_back(json_of(world));
  return json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace manyworld::cli
