// Turns snapshots into the dataclasses of status.py, and fetches another manager's.
#include <type_traits>

#include "convert.hpp"
#include "core/status_fields.hpp"
#include "manyworld/manager.hpp"
#include "manyworld/metrics.hpp"
#include "module.hpp"

namespace manyworld::python {
namespace {

using nb::handle;

/// A class, so that its overloads can call each other in any order.
struct ToObject {
  template <class T>
  static nb::object of(const T& value) {
    if constexpr (std::is_enum_v<T>) {
      return to_python(to_string(value));
    } else if constexpr (std::is_arithmetic_v<T>) {
      return nb::cast(value);
    } else {
      return to_python(value);
    }
  }

  template <class T>
  static nb::object of(const std::optional<T>& value) {
    return value ? of(*value) : nb::none();
  }

  template <class T>
  static nb::object of(const std::vector<T>& values) {
    return list_of(values);
  }

  template <class T, std::size_t Size>
  static nb::object of(const std::array<T, Size>& values) {
    return list_of(values);
  }

  static nb::object of(const std::map<Route, RouteBytes>& routes) {
    nb::dict dict;
    for (const auto& [route, bytes] : routes) dict[of(route)] = of(bytes);
    return nb::borrow(dict);
  }

  static nb::object of(const Epoch& epoch) { return nb::make_tuple(epoch.host, epoch.counter); }
  static nb::object of(const RouteBytes& bytes) { return record("RouteBytes", bytes); }
  static nb::object of(const Counters& counters) { return record("Counters", counters); }
  static nb::object of(const Latencies& latencies) { return record("Latencies", latencies); }
  static nb::object of(const MemoryStatus& memory) { return record("MemoryStatus", memory); }
  static nb::object of(const PeerStatus& peer) { return record("PeerStatus", peer); }

  static nb::object of(const Histogram& histogram) {
    nb::list bounds;
    for (const std::uint32_t micros : Histogram::bounds_us) bounds.append(micros / 1e6);
    nb::dict fields;
    fields["bounds"] = bounds;
    return record("Histogram", histogram, fields);
  }

  template <class Range>
  static nb::object list_of(const Range& values) {
    nb::list list;
    for (const auto& value : values) list.append(of(value));
    return nb::borrow(list);
  }

  /// The fields go by name, so a dataclass that differs from its struct raises TypeError.
  template <class T>
  static nb::object record(const char* type, const T& status, const nb::dict& fields = {}) {
    detail::for_each_field(status, [&](const char* name, const auto& value, detail::FieldKind) {
      fields[name] = of(value);
    });
    return call_program(from_package("status", type), nb::make_tuple(), fields);
  }
};

ManagerStatus fetch(handle address, handle token, handle token_file, handle timeout,
                    handle directory) {
  const std::string where = string_from(address, "address");
  const FetchOptions options{token.is_none() ? "" : bytes_from(token, "token"),
                             token_file.is_none() ? "" : path_from(token_file, "token_file"),
                             duration_from(timeout, "timeout"),
                             directory.is_none() ? "" : path_from(directory, "socket_directory")};
  return without_gil([&] { return fetch_status(where, options).value(); });
}

}  // namespace

nb::object to_python(const WorldStatus& status) { return ToObject::record("WorldStatus", status); }

nb::object to_python(const ManagerStatus& status) {
  return ToObject::record("ManagerStatus", status);
}

void bind_status(nb::module_& module) {
  const auto bind = [&](const char* name, auto render) {
    module.def(
        name,
        [render](handle address, handle token, handle token_file, handle timeout,
                 handle directory) {
          return render(fetch(address, token, token_file, timeout, directory));
        },
        required("address"), nb::kw_only(), or_none("token"), or_none("token_file"),
        required("timeout") = to_python(FetchOptions().timeout), or_none("socket_directory"));
  };
  bind("fetch_status", [](const ManagerStatus& status) { return to_python(status); });
  bind("fetch_metrics",
       [](const ManagerStatus& status) { return to_python(to_prometheus(status)); });
  module.attr("prometheus_content_type") = to_python(prometheus_content_type);
}

}  // namespace manyworld::python
