// Lays a status out for people.
#include "cli/status.hpp"
#include "core/text.hpp"
#include "manyworld/detail/serving_worlds.hpp"
#include "text/format.hpp"

namespace manyworld::cli {
namespace {

using detail::cat;
using detail::printable;
using tools::format_size;

std::string routes_of(const PeerStatus& peer) {
  std::string text(to_string(peer.link));
  if (peer.route != peer.link) text += cat("+", to_string(peer.route));
  if (peer.gpu_route) text += cat("+", to_string(*peer.gpu_route));
  return text;
}

/// "yes" or "no" for each of those routes.
std::string encryption_of(const PeerStatus& peer) {
  const auto word = [](bool encrypted) { return encrypted ? "yes" : "no"; };
  std::string text = word(peer.link_encrypted);
  if (peer.route != peer.link) text += cat("+", word(peer.route_encrypted));
  if (peer.gpu_route) text += cat("+", word(peer.gpu_route_encrypted));
  return text;
}

tools::Row row_of(std::string who, const PeerStatus& peer) {
  const Counters& counters = peer.counters;
  if (counters.sessions == 0) return {std::move(who), "missing"};
  RouteBytes bytes;
  for (const auto& [route, some] : counters.bytes) {
    bytes.sent += some.sent;
    bytes.received += some.received;
  }
  return {std::move(who),
          peer.connected ? "connected" : "away",
          printable(peer.address),
          routes_of(peer),
          encryption_of(peer),
          cat(peer.pid),
          cat(counters.messages_sent, " (", format_size(bytes.sent), ")"),
          cat(counters.messages_received, " (", format_size(bytes.received), ")"),
          cat(peer.pending_sends, " / ", peer.pending_receives),
          cat(peer.queued_messages, " (", format_size(peer.queued_bytes), ")"),
          cat(counters.losses)};
}

void add_table(std::string who, std::vector<tools::Row> rows, std::vector<std::string>& lines) {
  rows.insert(rows.begin(), {std::move(who), "state", "address", "route", "encrypted", "pid",
                             "sent", "received", "pending send / recv", "unread", "losses"});
  constexpr std::size_t first_number_column = 5;
  for (const std::string& line : tools::align_columns(rows, first_number_column)) {
    lines.push_back("  " + line);
  }
}

void explain(const std::string& who, const PeerStatus& peer, std::vector<std::string>& lines) {
  const auto add = [&](std::string_view what, const std::string& why) {
    if (!why.empty()) lines.push_back(cat("  ", who, what, printable(why)));
  };
  if (!peer.connected) return add(": ", peer.reason);
  if (peer.link != Route::shm) add(", route: ", peer.route_reason);
  if (peer.gpu_route) add(", GPU route: ", peer.gpu_route_reason);
}

/// The replica's name, if `world` is a leader's end of its connection to one.
std::optional<std::string> replica_in(const WorldStatus& world) {
  const auto name = detail::replica_named_by(world.name);
  if (!name || world.rank != 0 || world.peers.size() != 1) return {};
  return printable(*name);
}

void describe_replicas(const ManagerStatus& status, std::vector<std::string>& lines) {
  std::vector<tools::Row> rows;
  std::vector<std::string> reasons;
  for (const WorldStatus& world : status.worlds) {
    if (const auto name = replica_in(world)) {
      rows.push_back(row_of(*name, world.peers[0]));
      explain(*name, world.peers[0], reasons);
    }
  }
  if (rows.empty()) return;
  lines.insert(lines.end(), {"", tools::count_of(rows.size(), "replica")});
  add_table("name", std::move(rows), lines);
  lines.insert(lines.end(), reasons.begin(), reasons.end());
}

void describe(const WorldStatus& world, std::vector<std::string>& lines) {
  lines.push_back(
      cat("world \"", printable(world.name), "\": ", world.ready ? "ready" : "NOT READY"));
  lines.push_back(cat("  rank ", world.rank, " of ", world.size, ", host ",
                      printable(world.address), ", backend ", to_string(world.backend),
                      ", timeout ", world.timeout));
  if (!world.reason.empty()) lines.push_back("  " + printable(world.reason));
  if (!world.collectives_reason.empty()) {
    lines.push_back("  collectives: " + printable(world.collectives_reason));
  }
  if (world.peers.empty()) return;

  std::vector<tools::Row> rows;
  rows.reserve(world.peers.size());
  for (const PeerStatus& peer : world.peers) rows.push_back(row_of(cat(peer.rank), peer));
  add_table("rank", std::move(rows), lines);

  for (const PeerStatus& peer : world.peers) {
    const bool said = !peer.connected && world.reason.find(peer.reason) != std::string::npos;
    if (!said) explain(cat("rank ", peer.rank), peer, lines);
  }
}

}  // namespace

std::vector<std::string> status_table(const ManagerStatus& status) {
  std::string heading = tools::count_of(status.worlds.size(), "world") + "; listening on";
  for (const std::string& listener : status.listeners) heading += " " + printable(listener);
  std::vector<std::string> lines{heading};
  if (!status.not_ready.empty()) lines.push_back("NOT READY: " + printable(status.not_ready));
  describe_replicas(status, lines);
  for (const WorldStatus& world : status.worlds) {
    if (replica_in(world)) continue;
    lines.emplace_back();
    describe(world, lines);
  }
  return lines;
}

}  // namespace manyworld::cli
