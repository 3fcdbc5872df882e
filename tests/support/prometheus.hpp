// Reads pages of metrics, and has Prometheus's own checker look at them.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace manyworld::test {

/// Every single byte, and names that try to end their label or to pass for another.
std::vector<std::string> awkward_names();

/// The values by `name{labels}`, without the `manyworld_`. Throws if a series occurs twice.
std::map<std::string, double> series_in(const std::string& page);

/// False if promtool is not on PATH. Then it throws instead if MANYWORLD_REQUIRE_PROMTOOL is set.
bool has_promtool();
/// What `promtool check metrics` has against `page`; empty if nothing.
std::string complaints_about(const std::string& page);

}  // namespace manyworld::test
