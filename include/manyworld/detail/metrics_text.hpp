// Prometheus's text format, for the library's metrics and for serving's. It is no part of the API.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "manyworld/export.hpp"

namespace manyworld::detail {

class MANYWORLD_API MetricsText {
 public:
  /// `name="value"`. It is valid whatever bytes `value` holds, and different values stay different.
  static std::string label(std::string_view name, std::string_view value);
  /// Exact, and free of the locale.
  static std::string seconds(std::uint64_t nanoseconds);

  /// Starts the family `manyworld_<name>`. What ends in `_total` is a counter.
  void family(std::string_view name, std::string_view help, std::string_view type = "gauge");

  /// Adds to the family that was started last. `labels` are separated by commas.
  void sample(std::string_view labels, std::string_view value, std::string_view suffix = {});
  void sample(std::string_view labels, std::uint64_t value, std::string_view suffix = {}) {
    sample(labels, std::to_string(value), suffix);
  }

  std::string take() { return std::move(text_); }

 private:
  std::string name_;
  std::string text_;
};

}  // namespace manyworld::detail
