// Lays a status out for people.
#include "cli/status.hpp"
#include "core/text.hpp"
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

tools::Row row_of(const PeerStatus& peer) {
  const Counters& counters = peer.counters;
  if (counters.sessions == 0) return {cat(peer.rank), "missing"};
  RouteBytes bytes;
  for (const auto& [route, some] : counters.bytes) {
    bytes.sent += some.sent;
    bytes.received += some.received;
  }
  return {cat(peer.rank),
          peer.connected ? "connected" : "away",
          printable(peer.address),
          routes_of(peer),
          cat(peer.pid),
          cat(counters.messages_sent, " (", format_size(bytes.sent), ")"),
          cat(counters.messages_received, " (", format_size(bytes.received), ")"),
          cat(peer.pending_sends, " / ", peer.pending_receives),
          cat(peer.queued_messages, " (", format_size(peer.queued_bytes), ")"),
          cat(counters.losses)};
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

  std::vector<tools::Row> rows{{"rank", "state", "address", "route", "pid", "sent", "received",
                                "pending send / recv", "unread", "losses"}};
  for (const PeerStatus& peer : world.peers) rows.push_back(row_of(peer));
  constexpr std::size_t first_number_column = 4;
  for (const std::string& line : tools::align_columns(rows, first_number_column))
    lines.push_back("  " + line);

  for (const PeerStatus& peer : world.peers) {
    const auto explain = [&](std::string_view what, const std::string& why) {
      if (!why.empty()) lines.push_back(cat("  rank ", peer.rank, what, printable(why)));
    };
    if (!peer.connected) {
      if (world.reason.find(peer.reason) == std::string::npos) explain(": ", peer.reason);
      continue;
    }
    if (peer.link != Route::shm) explain(", route: ", peer.route_reason);
    if (peer.gpu_route) explain(", GPU route: ", peer.gpu_route_reason);
  }
}

}  // namespace

std::vector<std::string> status_table(const ManagerStatus& status) {
  std::string heading = tools::count_of(status.worlds.size(), "world") + "; listening on";
  for (const std::string& listener : status.listeners) heading += " " + printable(listener);
  std::vector<std::string> lines{heading};
  if (!status.not_ready.empty()) lines.push_back("not ready: " + printable(status.not_ready));
  for (const WorldStatus& world : status.worlds) {
    lines.emplace_back();
    describe(world, lines);
  }
  return lines;
}

}  // namespace manyworld::cli
