// Turns the snapshots of a pool and a replica into the dataclasses of serving/_status.py.
#include <type_traits>

#include "convert.hpp"
#include "module.hpp"

namespace manyworld::python {
namespace {

/// A class, so that its overloads can call each other in any order.
struct ServingRecord {
  template <class T>
  static nb::object of(const T& value) {
    if constexpr (std::is_arithmetic_v<T>) {
      return nb::cast(value);
    } else {
      nb::list list;
      for (const auto& each : value) list.append(of(each));
      return nb::borrow(list);
    }
  }

  static nb::object of(const std::string& text) { return to_python(text); }

  static nb::object of(const std::map<std::string, std::uint64_t>& counts) {
    nb::dict dict;
    for (const auto& [name, count] : counts) dict[of(name)] = count;
    return nb::borrow(dict);
  }

  static nb::object of(const Distribution& values) {
    return record("Distribution", values.counts, values.sum);
  }

  static nb::object of(const HandlerTotals& totals) {
    return record("HandlerTotals", totals.served, totals.failed, totals.batch_size,
                  totals.handler_microseconds);
  }

  static nb::object of(const ReplicaStatus& replica) {
    return record("ReplicaStatus", replica.name, replica.stage, replica.pid, replica.load,
                  replica.served, replica.links, replica.draining, replica.failed, replica.out,
                  replica.model, replica.version, replica.conversations);
  }

  static nb::object of(const StageStatus& stage) {
    return record("StageStatus", stage.replicas, stage.replicas_lost, stage.handlers);
  }

  static nb::object of(const ModelStatus& model) {
    return record("ModelStatus", model.name, model.not_ready, model.queued, model.in_flight,
                  model.requests, model.retries, model.replays, model.queue_microseconds,
                  model.first_output_microseconds, model.stages);
  }

  template <class... Fields>
  static nb::object record(const char* type, const Fields&... fields) {
    return call(from_package("serving._status", type), of(fields)...);
  }
};

}  // namespace

nb::object to_python(const PoolStatus& status) {
  return ServingRecord::record("PoolStatus", status.replicas, status.queued, status.in_flight,
                               status.retries, status.replicas_lost, status.handler_failures,
                               status.unread_errors, status.replays, status.conversations,
                               status.not_ready, status.models);
}

nb::object to_python(const ReplicaActivity& activity) {
  return ServingRecord::record("ReplicaActivity", activity.model, activity.version, activity.stage,
                               activity.not_ready, activity.leaders, activity.queued,
                               activity.running, activity.conversations, activity.handlers,
                               activity.queue_microseconds);
}

}  // namespace manyworld::python
