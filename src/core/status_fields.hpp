// The one list of the fields of manyworld/status.hpp, from which the status query's bytes, the
// command's JSON and Python's dataclasses are all made.
//
// The order is on the wire. The build fails if a struct gains a field that is not listed here.
#pragma once

#include <cstddef>
#include <tuple>
#include <type_traits>
#include <utility>

#include "manyworld/status.hpp"

namespace manyworld::detail {

enum class FieldKind {
  plain,
  random_id,   ///< It uses all 64 bits.
  world_name,  ///< Any bytes, which must arrive unchanged.
};

template <class Struct, class T>
struct StatusField {
  const char* name;
  T Struct::*member;
  FieldKind kind;
};

template <class Struct, class T>
constexpr StatusField<Struct, T> status_field(const char* name, T Struct::*member,
                                              FieldKind kind = FieldKind::plain) {
  return {name, member, kind};
}

// clang-format off
constexpr auto fields_of(const RouteBytes* /*type*/) {
  return std::tuple{
      status_field("sent", &RouteBytes::sent),
      status_field("received", &RouteBytes::received),
  };
}

constexpr auto fields_of(const Counters* /*type*/) {
  return std::tuple{
      status_field("messages_sent", &Counters::messages_sent),
      status_field("messages_received", &Counters::messages_received),
      status_field("sessions", &Counters::sessions),
      status_field("losses", &Counters::losses),
      status_field("bytes", &Counters::bytes),
      status_field("sends_refused", &Counters::sends_refused),
      status_field("sends_lost", &Counters::sends_lost),
  };
}

constexpr auto fields_of(const Histogram* /*type*/) {
  return std::tuple{
      status_field("buckets", &Histogram::buckets),
      status_field("sum", &Histogram::sum),
  };
}

constexpr auto fields_of(const Latencies* /*type*/) {
  return std::tuple{
      status_field("small_send", &Latencies::small_send),
      status_field("large_send", &Latencies::large_send),
      status_field("delivery", &Latencies::delivery),
      status_field("recovery", &Latencies::recovery),
  };
}

constexpr auto fields_of(const PeerStatus* /*type*/) {
  return std::tuple{
      status_field("rank", &PeerStatus::rank),
      status_field("connected", &PeerStatus::connected),
      status_field("reason", &PeerStatus::reason),
      status_field("incarnation", &PeerStatus::incarnation, FieldKind::random_id),
      status_field("pid", &PeerStatus::pid),
      status_field("address", &PeerStatus::address),
      status_field("link", &PeerStatus::link),
      status_field("route", &PeerStatus::route),
      status_field("route_reason", &PeerStatus::route_reason),
      status_field("pending_sends", &PeerStatus::pending_sends),
      status_field("pending_receives", &PeerStatus::pending_receives),
      status_field("queued_messages", &PeerStatus::queued_messages),
      status_field("queued_bytes", &PeerStatus::queued_bytes),
      status_field("counters", &PeerStatus::counters),
      status_field("gpu_route", &PeerStatus::gpu_route),
      status_field("gpu_route_reason", &PeerStatus::gpu_route_reason),
      status_field("channels_connected", &PeerStatus::channels_connected),
      status_field("latencies", &PeerStatus::latencies),
      status_field("death_watched", &PeerStatus::death_watched),
      status_field("link_encrypted", &PeerStatus::link_encrypted),
      status_field("route_encrypted", &PeerStatus::route_encrypted),
      status_field("gpu_route_encrypted", &PeerStatus::gpu_route_encrypted),
  };
}

constexpr auto fields_of(const Epoch* /*type*/) {
  return std::tuple{
      status_field("host", &Epoch::host, FieldKind::random_id),
      status_field("counter", &Epoch::counter),
  };
}

constexpr auto fields_of(const WorldStatus* /*type*/) {
  return std::tuple{
      status_field("name", &WorldStatus::name, FieldKind::world_name),
      status_field("rank", &WorldStatus::rank),
      status_field("size", &WorldStatus::size),
      status_field("address", &WorldStatus::address),
      status_field("backend", &WorldStatus::backend),
      status_field("timeout", &WorldStatus::timeout),
      status_field("ready", &WorldStatus::ready),
      status_field("reason", &WorldStatus::reason),
      status_field("closed", &WorldStatus::closed),
      status_field("epoch", &WorldStatus::epoch),
      status_field("peers", &WorldStatus::peers),
      status_field("collectives_reason", &WorldStatus::collectives_reason),
  };
}

constexpr auto fields_of(const MemoryStatus* /*type*/) {
  return std::tuple{
      status_field("limit_bytes", &MemoryStatus::limit_bytes),
      status_field("prefetch_bytes", &MemoryStatus::prefetch_bytes),
      status_field("spare_bytes", &MemoryStatus::spare_bytes),
  };
}

constexpr auto fields_of(const ManagerStatus* /*type*/) {
  return std::tuple{
      status_field("worlds", &ManagerStatus::worlds),
      status_field("listeners", &ManagerStatus::listeners),
      status_field("not_ready", &ManagerStatus::not_ready),
      status_field("memory", &ManagerStatus::memory),
  };
}
// clang-format on

template <class T>
concept StatusStruct = requires(const T* type) {
  fields_of(type);
};

/// Initialises a field of any type, in expressions that are never evaluated.
template <std::size_t>
struct AnyField {
  template <class T>
  operator T() const&&;
};

template <class T, std::size_t... Indices>
constexpr bool takes_initialisers(std::index_sequence<Indices...> /*count*/) {
  return requires { T{AnyField<Indices>()...}; };
}

/// Calls `visit(name, value, kind)` for each field of `status`, which may be const.
template <class T, class Visit>
void for_each_field(T& status, Visit visit) {
  using Struct = std::remove_const_t<T>;
  constexpr auto fields = fields_of(static_cast<const Struct*>(nullptr));
  constexpr std::size_t count = std::tuple_size_v<decltype(fields)>;
  static_assert(takes_initialisers<Struct>(std::make_index_sequence<count>()) &&
                    !takes_initialisers<Struct>(std::make_index_sequence<count + 1>()),
                "fields_of must list every field of the struct");
  std::apply([&](const auto&... each) { (visit(each.name, status.*each.member, each.kind), ...); },
             fields);
}

}  // namespace manyworld::detail
