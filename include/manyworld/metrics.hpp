// A manager's counters, gauges and latency histograms in Prometheus's text format.
#pragma once

#include <string>
#include <string_view>

#include "manyworld/export.hpp"
#include "manyworld/status.hpp"

namespace manyworld {

/// The Content-Type with which to serve `to_prometheus` over HTTP.
inline constexpr std::string_view prometheus_content_type =
    "text/plain; version=0.0.4; charset=utf-8";

/// Renders `status`, which may be this process's or another's. The result is valid whatever bytes
/// the worlds' names hold, and different names give different labels.
[[nodiscard]] MANYWORLD_API std::string to_prometheus(const ManagerStatus& status);

}  // namespace manyworld
