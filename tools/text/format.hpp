// Numbers, commands and tables as people read them.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace manyworld::tools {

/// Such as "0.8 ms", "350 ms" or "2.05 s".
std::string format_duration(std::chrono::nanoseconds duration);
/// Rounded, such as "512 B" or "1.5 MiB".
std::string format_size(std::uint64_t bytes);
/// Such as "1 kill" or "2 kills".
std::string count_of(std::uint64_t count, const std::string& noun);
/// The words, quoted so that a shell would read the same words back.
std::string format_command(const std::vector<std::string>& words);

using Row = std::vector<std::string>;

/// A line for each row. Columns from `first_number_column` on are aligned to the right.
std::vector<std::string> align_columns(const std::vector<Row>& rows,
                                       std::size_t first_number_column = SIZE_MAX);

}  // namespace manyworld::tools
