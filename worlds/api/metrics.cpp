// Renders a manager's status in Prometheus's text format.
#include "manyworld/metrics.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "manyworld/detail/metrics_text.hpp"

namespace manyworld {
namespace {

using detail::cat;

/// A family's samples must stand together, so each family walks through all the worlds.
class Page : public detail::MetricsText {
 public:
  explicit Page(const ManagerStatus& status) : worlds_(status.worlds) {
    for (const WorldStatus& world : worlds_) labels_.push_back(label("world", world.name));
  }

  template <class F>
  void for_worlds(F write) {
    for (std::size_t i = 0; i < worlds_.size(); ++i) write(worlds_[i], labels_[i]);
  }

  template <class F>
  void for_peers(F write) {
    for_worlds([&](const WorldStatus& world, const std::string& labels) {
      for (const PeerStatus& peer : world.peers) {
        write(peer, cat(labels, ",peer=\"", peer.rank, "\""));
      }
    });
  }

  template <class T>
  void gauge(std::string_view name, std::string_view help, T PeerStatus::*field) {
    family(name, help);
    for_peers([&](const PeerStatus& peer, const std::string& at) { sample(at, peer.*field); });
  }

  void counter(std::string_view name, std::string_view help, std::uint64_t Counters::*field) {
    family(name, help);
    for_peers(
        [&](const PeerStatus& peer, const std::string& at) { sample(at, peer.counters.*field); });
  }

  void bytes(std::string_view name, std::string_view help, std::uint64_t RouteBytes::*field) {
    family(name, help);
    for_peers([&](const PeerStatus& peer, const std::string& at) {
      for (const auto& [route, carried] : peer.counters.bytes) {
        sample(cat(at, ",", label("route", to_string(route))), carried.*field);
      }
    });
  }

  /// One per world: one per peer would be 19 series for each.
  void histogram(std::string_view name, std::string_view help, Histogram Latencies::*field) {
    family(name, help, "histogram");
    for_worlds([&](const WorldStatus& world, const std::string& at) {
      std::uint64_t count = 0;
      for (std::size_t i = 0; i <= Histogram::bounds_us.size(); ++i) {
        for (const PeerStatus& peer : world.peers) count += (peer.latencies.*field).buckets[i];
        const bool last = i == Histogram::bounds_us.size();
        const std::string bound = last ? "+Inf" : seconds(Histogram::bounds_us[i] * 1000ULL);
        sample(cat(at, ",le=\"", bound, "\""), count, "_bucket");
      }
      std::uint64_t sum = 0;
      for (const PeerStatus& peer : world.peers) {
        sum += static_cast<std::uint64_t>((peer.latencies.*field).sum.count());
      }
      sample(at, seconds(sum), "_sum");
      sample(at, count, "_count");
    });
  }

 private:
  const std::vector<WorldStatus>& worlds_;
  std::vector<std::string> labels_;
};

void write_memory(Page& page, const MemoryStatus& memory) {
  page.family("memory_limit_bytes", "The manager's memory_limit.");
  page.sample("", memory.limit_bytes);
  page.family("memory_prefetch_bytes", "Messages fetched ahead, and room promised to senders.");
  page.sample("", memory.prefetch_bytes);
  page.family("memory_spare_bytes", "Freed buffers that are kept for reuse.");
  page.sample("", memory.spare_bytes);
}

void write_worlds(Page& page) {
  page.family("world_info", "Always 1. The labels describe this member.");
  page.for_worlds([&](const WorldStatus& world, const std::string& at) {
    page.sample(
        cat(at, ",rank=\"", world.rank, "\",", Page::label("backend", to_string(world.backend))),
        1);
  });
  page.family("world_ranks", "The size of the world.");
  page.for_worlds(
      [&](const WorldStatus& world, const std::string& at) { page.sample(at, world.size); });
  page.family("world_ready", "1 while there is a session with every other rank.");
  page.for_worlds(
      [&](const WorldStatus& world, const std::string& at) { page.sample(at, world.ready); });
}

void write_peers(Page& page) {
  page.gauge("peer_connected", "1 while there is a session.", &PeerStatus::connected);
  page.gauge("pending_sends", "Sends that have not ended.", &PeerStatus::pending_sends);
  page.gauge("pending_receives", "Receives that have not ended.", &PeerStatus::pending_receives);
  page.gauge("queued_messages", "Messages and offers that no receive has matched.",
             &PeerStatus::queued_messages);
  page.gauge("queued_bytes", "The memory that queued messages hold.", &PeerStatus::queued_bytes);

  page.counter("sessions_total", "Sessions started.", &Counters::sessions);
  page.counter("losses_total", "Sessions that ended without a goodbye.", &Counters::losses);
  page.counter("messages_sent_total", "Messages sent.", &Counters::messages_sent);
  page.counter("messages_received_total", "Messages that arrived whole.",
               &Counters::messages_received);
  page.counter("sends_refused_total", "Sends that were beyond a limit on messages.",
               &Counters::sends_refused);
  page.counter("sends_lost_total", "Sends that failed although nobody waited for them.",
               &Counters::sends_lost);
  page.bytes("sent_bytes_total", "Payload bytes sent.", &RouteBytes::sent);
  page.bytes("received_bytes_total", "Payload bytes received.", &RouteBytes::received);
}

void write_latencies(Page& page) {
  const std::string sampled = cat(" One in ", Latencies::sampling, " is timed.");
  page.histogram("small_send_seconds", "From a send until the link has the message." + sampled,
                 &Latencies::small_send);
  page.histogram("large_send_seconds", "From a send until the receiver has the message.",
                 &Latencies::large_send);
  page.histogram("delivery_seconds", "From a header's arrival until a receive has it." + sampled,
                 &Latencies::delivery);
  page.histogram("recovery_seconds", "From the loss of a session until the next one starts.",
                 &Latencies::recovery);
}

}  // namespace

std::string to_prometheus(const ManagerStatus& status) {
  Page page(status);
  page.family("ready", "0 while a pool or a replica here cannot serve, or a world is not ready.");
  page.sample("",
              status.not_ready.empty() && std::ranges::all_of(status.worlds, &WorldStatus::ready));
  page.family("worlds", "Open worlds.");
  page.sample("", status.worlds.size());
  write_memory(page, status.memory);
  write_worlds(page);
  write_peers(page);
  write_latencies(page);
  return page.take();
}

}  // namespace manyworld
