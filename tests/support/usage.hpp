// What this process holds and spends, as the kernel sees it, and scoped changes of its settings.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "manyworld/fwd.hpp"
#include "process/scratch.hpp"

namespace manyworld::test {

std::vector<int> open_descriptors();
std::size_t thread_count();
/// The memory mappings whose line in /proc/PID/maps contains `text`. By default, this process's.
std::size_t mapping_count(std::string_view text = {}, std::optional<int> pid = {});
std::size_t resident_bytes();
/// The bytes that `malloc` has handed out. A sanitizer's allocator is not counted.
std::size_t heap_bytes();
/// What the machine and this process's control group could still give.
std::size_t available_bytes();
/// The share of one core that this process uses while the caller sleeps for `period`.
double cpu_share_over(Duration period);

/// Sets the limit on descriptors for this scope, as far as the hard limit allows.
class DescriptorLimit {
 public:
  explicit DescriptorLimit(std::size_t limit);
  DescriptorLimit(const DescriptorLimit&) = delete;
  DescriptorLimit& operator=(const DescriptorLimit&) = delete;
  ~DescriptorLimit();

  [[nodiscard]] std::size_t value() const { return value_; }

 private:
  std::size_t value_;
  std::size_t before_;
};

/// Sets or unsets an environment variable for this scope, which must outlive every manager.
class Variable {
 public:
  Variable(std::string name, const std::optional<std::string>& value);
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable();

 private:
  std::string name_;
  std::optional<std::string> before_;
};

using tools::TemporaryDirectory;

}  // namespace manyworld::test
