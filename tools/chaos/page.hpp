// Draws a timeline as one HTML page, with no script and nothing to fetch.
#pragma once

#include <string>

#include "chaos/timeline.hpp"

namespace manyworld::tools {

/// `command` is what repeats the run. It, and all text from the ranks, stays text.
std::string render_page(const Timeline& timeline, const std::string& command);

}  // namespace manyworld::tools
