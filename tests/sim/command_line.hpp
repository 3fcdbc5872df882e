// The command line that the simulators share.
#pragma once

#include <charconv>
#include <cstdint>
#include <iostream>
#include <optional>
#include <string_view>
#include <vector>

namespace manyworld::detail::sim {

inline constexpr std::string_view usage = R"(Flags: [--seed FIRST] [--count N] [--trace]

Plays N fault schedules (default 1), from seed FIRST on (default 1).
The first broken promise ends the run with its trace and status 1. --trace prints every trace.
)";

/// From this many schedules on, a kind of fault or a path that never occurred is a failure.
inline constexpr std::uint64_t enough_to_cover = 5000;

struct Options {
  std::uint64_t seed = 1;
  std::uint64_t count = 1;
  bool trace = false;
};

inline std::optional<Options> parse(const char* program,
                                    const std::vector<std::string_view>& words) {
  Options options;
  for (auto word = words.begin(); word != words.end(); ++word) {
    const std::string_view flag = *word;
    if (flag == "--trace") {
      options.trace = true;
      continue;
    }
    if (flag != "--seed" && flag != "--count") {
      std::cerr << program << ": unknown option " << flag << '\n';
      return {};
    }
    const std::string_view text = ++word == words.end() ? "" : *word;
    std::uint64_t& value = flag == "--seed" ? options.seed : options.count;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    if (error != std::errc() || end != text.end() || options.count == 0) {
      std::cerr << program << ": " << flag << " cannot be \"" << text << "\"\n";
      return {};
    }
  }
  return options;
}

/// A whole `main`.
inline int run_command(int argc, char** argv,
                       int (*run)(const Options& options, const char* program)) {
  const std::vector<std::string_view> words(argv + 1, argv + argc);
  if (words.size() == 1 && words[0] == "--help") {
    std::cout << usage;
    return 0;
  }
  if (const auto options = parse(argv[0], words)) return run(*options, argv[0]);
  std::cerr << usage;
  return 2;
}

}  // namespace manyworld::detail::sim
