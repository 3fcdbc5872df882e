// Turns snapshots into the dataclasses of status.py, and fetches another manager's.
#include <functional>

#include "convert.hpp"
#include "manyworld/manager.hpp"
#include "manyworld/metrics.hpp"
#include "module.hpp"

namespace manyworld::python {
namespace {

using nb::handle;

/// The values are in the order of the dataclass's fields.
template <class... Values>
nb::object record(const char* type, Values&&... values) {
  return call(from_package("status", type), std::forward<Values>(values)...);
}

template <class Range, class Convert>
nb::list list_of(const Range& range, Convert convert) {
  nb::list list;
  for (const auto& each : range) list.append(convert(each));
  return list;
}

nb::object name_of(Route route) { return to_python(to_string(route)); }

nb::object from_histogram(const Histogram& histogram) {
  return record("Histogram", list_of(Histogram::bounds_us, [](double us) { return us / 1e6; }),
                list_of(histogram.buckets, std::identity()), to_python(histogram.sum));
}

nb::object from_counters(const Counters& counters) {
  nb::dict bytes;
  for (const auto& [route, count] : counters.bytes) {
    bytes[name_of(route)] = record("RouteBytes", count.sent, count.received);
  }
  return record("Counters", counters.messages_sent, counters.messages_received, counters.sessions,
                counters.losses, bytes, counters.sends_refused, counters.sends_lost);
}

nb::object from_peer(const PeerStatus& peer) {
  const Latencies& times = peer.latencies;
  return record(
      "PeerStatus", peer.rank, peer.connected, to_python(peer.reason), peer.incarnation, peer.pid,
      to_python(peer.address), name_of(peer.link), name_of(peer.route),
      to_python(peer.route_reason), peer.pending_sends, peer.pending_receives, peer.queued_messages,
      peer.queued_bytes, from_counters(peer.counters),
      peer.gpu_route ? name_of(*peer.gpu_route) : nb::none(), to_python(peer.gpu_route_reason),
      peer.channels_connected,
      record("Latencies", from_histogram(times.small_send), from_histogram(times.large_send),
             from_histogram(times.delivery), from_histogram(times.recovery)),
      peer.death_watched);
}

ManagerStatus fetch(handle address, handle token, handle token_file, handle timeout) {
  const std::string where = string_from(address, "address");
  const FetchOptions options{token.is_none() ? "" : bytes_from(token, "token"),
                             token_file.is_none() ? "" : path_from(token_file, "token_file"),
                             duration_from(timeout, "timeout")};
  return without_gil([&] { return fetch_status(where, options).value(); });
}

}  // namespace

nb::object to_python(const WorldStatus& status) {
  nb::object epoch = nb::none();
  if (status.epoch) epoch = nb::make_tuple(status.epoch->host, status.epoch->counter);
  return record("WorldStatus", to_python(status.name), status.rank, status.size,
                to_python(status.address), to_python(to_string(status.backend)),
                to_python(status.timeout), status.ready, to_python(status.reason),
                status.closed ? to_python(*status.closed) : nb::none(), epoch,
                list_of(status.peers, from_peer), to_python(status.collectives_reason));
}

nb::object to_python(const ManagerStatus& status) {
  const auto convert = [](const auto& each) { return to_python(each); };
  return record("ManagerStatus", list_of(status.worlds, convert),
                list_of(status.listeners, convert));
}

void bind_status(nb::module_& module) {
  const auto bind = [&](const char* name, auto render) {
    module.def(
        name,
        [render](handle address, handle token, handle token_file, handle timeout) {
          return render(fetch(address, token, token_file, timeout));
        },
        required("address"), nb::kw_only(), or_none("token"), or_none("token_file"),
        required("timeout") = to_python(FetchOptions().timeout));
  };
  bind("fetch_status", [](const ManagerStatus& status) { return to_python(status); });
  bind("fetch_metrics",
       [](const ManagerStatus& status) { return to_python(to_prometheus(status)); });
  module.attr("prometheus_content_type") = to_python(prometheus_content_type);
}

}  // namespace manyworld::python
