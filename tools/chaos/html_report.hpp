// Draws a timeline as one HTML page, with no script and nothing to fetch.
#pragma once

#include <string>

#include "chaos/timeline.hpp"

namespace manyworld::tools {

/// `command` is what repeats the run. It is escaped, as is all text from the ranks.
std::string render_html_report(const Timeline& timeline, const std::string& command);

}  // namespace manyworld::tools
