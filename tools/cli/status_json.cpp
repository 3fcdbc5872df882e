// Writes a status as JSON, with the field names of manyworld/status.hpp.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/status.hpp"
#include "core/status_fields.hpp"
#include "manyworld/detail/serving_worlds.hpp"

namespace manyworld::cli {
namespace {

using Json = nlohmann::ordered_json;

/// A class, so that its overloads can call each other in any order.
struct ToJson {
  template <class T>
  static Json of(const T& value) {
    if constexpr (detail::StatusStruct<T>) {
      return object_of(value);
    } else if constexpr (std::is_enum_v<T>) {
      return to_string(value);
    } else {
      return value;
    }
  }

  template <class T>
  static Json of(const std::optional<T>& value) {
    return value ? of(*value) : Json();
  }

  template <class T>
  static Json of(const std::vector<T>& values) {
    Json json = Json::array();
    for (const T& value : values) json.push_back(of(value));
    return json;
  }

  static Json of(const std::map<Route, RouteBytes>& routes) {
    Json json = Json::object();
    for (const auto& [route, bytes] : routes) json[std::string(to_string(route))] = of(bytes);
    return json;
  }

  static Json of(const Error& error) { return {{"code", of(error.code)}, {"cause", error.cause}}; }

  template <class T>
  static Json object_of(const T& status) {
    Json json = Json::object();
    const auto add = [&]<class Value>(const std::string& name, const Value& value,
                                      detail::FieldKind kind) {
      if constexpr (std::is_same_v<Value, Duration>) {
        json[name + "_seconds"] = std::chrono::duration<double>(value).count();
      } else {
        json[name] = of(value);
      }
      // A string, since many readers of JSON round numbers above 2^53.
      if (kind == detail::FieldKind::random_id) json[name] = json[name].dump();
    };
    detail::for_each_field(status, add);
    return json;
  }
};

}  // namespace

std::string status_json(const ManagerStatus& status) {
  Json json = ToJson::of(status);
  json["ready"] =
      status.not_ready.empty() && std::ranges::all_of(status.worlds, &WorldStatus::ready);
  for (std::size_t i = 0; i < status.worlds.size(); ++i) {
    const auto replica = detail::replica_named_by(status.worlds[i].name);
    json["worlds"][i]["replica"] = replica ? Json(*replica) : Json();
  }
  json["latency_bounds_us"] = Histogram::bounds_us;
  return json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace manyworld::cli
