// Splits a page into series, and runs promtool.
#include "support/prometheus.hpp"

#include <cstdlib>
#include <sstream>
#include <system_error>

#include "process/child.hpp"
#include "support/wait.hpp"

namespace manyworld::test {

std::vector<std::string> awkward_names() {
  using namespace std::string_literals;
  std::vector<std::string> names{"a\"} 1\nmanyworld_worlds 9\n#",
                                 "\\xff",
                                 "\\\\xff",
                                 "\\n",
                                 "a\0b"s,
                                 "w\xc3\xb6rld",
                                 "a\xc3",
                                 "\xed\xa0\x80",
                                 "\xc0\xaf",
                                 "\x1b[2J"};
  for (int byte = 0; byte < 256; ++byte) names.emplace_back(1, static_cast<char>(byte));
  return names;
}

std::map<std::string, double> series_in(const std::string& page) {
  constexpr std::string_view prefix = "manyworld_";
  std::map<std::string, double> series;
  std::istringstream lines(page);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('#')) continue;
    if (!line.starts_with(prefix)) give_up("a stray line: " + line);
    const std::size_t space = line.rfind(' ');
    const std::string name = line.substr(prefix.size(), space - prefix.size());
    if (!series.emplace(name, std::stod(line.substr(space))).second) give_up("twice: " + line);
  }
  return series;
}

bool has_promtool() {
  try {
    complaints_about("");
    return true;
  } catch (const std::system_error&) {
    if (std::getenv("MANYWORLD_REQUIRE_PROMTOOL") != nullptr) throw;
    return false;
  }
}

std::string complaints_about(const std::string& page) {
  tools::Child promtool(
      {.argv = {"promtool", "check", "metrics"}, .capture = tools::Capture::output_and_errors});
  promtool.write(page);
  promtool.close_input();
  std::string said;
  while (const auto line = promtool.read_line(patience)) said += *line + "\n";
  const auto status = promtool.wait_for(patience);
  return status && status->success() ? said : "it failed: " + said;
}

}  // namespace manyworld::test
