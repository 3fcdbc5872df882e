// Writes families, samples and labels in Prometheus's text format.
#include "manyworld/detail/metrics_text.hpp"

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

std::string with_backslash_before(std::string_view text, std::string_view specials) {
  std::string out;
  for (const char c : text) {
    if (specials.find(c) != std::string_view::npos) out += '\\';
    out += c;
  }
  return out;
}

}  // namespace

// A label must be UTF-8, so other bytes are spelt `\xNN`. Backslashes are doubled first, lest two
// names become one series. The format's own escapes come on top of that.
std::string MetricsText::label(std::string_view name, std::string_view value) {
  const std::string text = printable(with_backslash_before(value, "\\"));
  return cat(name, "=\"", with_backslash_before(text, "\\\""), "\"");
}

std::string MetricsText::seconds(std::uint64_t nanoseconds) {
  constexpr std::uint64_t giga = 1'000'000'000;
  std::string fraction = cat(giga + nanoseconds % giga).substr(1);
  fraction.erase(fraction.find_last_not_of('0') + 1);
  return cat(nanoseconds / giga, fraction.empty() ? "" : ".", fraction);
}

void MetricsText::family(std::string_view name, std::string_view help, std::string_view type) {
  name_ = cat("manyworld_", name);
  text_ += cat("# HELP ", name_, " ", help, "\n# TYPE ", name_, " ",
               name.ends_with("_total") ? "counter" : type, "\n");
}

void MetricsText::sample(std::string_view labels, std::string_view value, std::string_view suffix) {
  text_ += cat(name_, suffix, labels.empty() ? "" : cat("{", labels, "}"), " ", value, "\n");
}

}  // namespace manyworld::detail
