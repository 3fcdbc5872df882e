// SpecList: the dtypes, shapes and devices of a message's tensors, with no allocation for each.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "core/layout.hpp"

namespace manyworld::detail {

/// Its views are valid until it changes.
class SpecList {
 public:
  SpecList() = default;
  explicit SpecList(std::vector<TensorSpec>&& specs) {
    for (const TensorSpec& spec : std::vector(std::move(specs))) {
      add({spec.shape, spec.dtype, spec.device});
    }
  }
  SpecList(const SpecList& other) : views_(other.views_), lengths_(other.lengths_) { repoint(); }
  SpecList(SpecList&&) noexcept = default;
  SpecList& operator=(const SpecList& other) { return *this = SpecList(other); }
  SpecList& operator=(SpecList&&) noexcept = default;
  ~SpecList() = default;

  [[nodiscard]] const SpecView* begin() const noexcept { return views_.data(); }
  [[nodiscard]] const SpecView* end() const noexcept { return views_.data() + views_.size(); }
  [[nodiscard]] std::size_t size() const noexcept { return views_.size(); }
  [[nodiscard]] bool empty() const noexcept { return views_.empty(); }
  const SpecView& operator[](std::size_t i) const noexcept { return views_[i]; }

  /// It keeps its memory.
  void clear() noexcept {
    views_.clear();
    lengths_.clear();
  }
  /// `dimensions` is the sum over all the tensors.
  void reserve(std::size_t tensors, std::size_t dimensions) {
    views_.reserve(tensors);
    lengths_.reserve(dimensions);
    repoint();
  }
  /// Returns the new tensor's shape, for the caller to fill in.
  std::span<std::int64_t> add(std::size_t dimensions, DType dtype, Device device) {
    const std::size_t first = lengths_.size();
    if (first + dimensions > lengths_.capacity()) reserve(0, 2 * (first + dimensions));
    lengths_.resize(first + dimensions);
    const std::span<std::int64_t> shape = std::span(lengths_).subspan(first);
    views_.push_back({shape, dtype, device});
    return shape;
  }
  void add(const SpecView& spec) {
    std::ranges::copy(spec.shape, add(spec.shape.size(), spec.dtype, spec.device).begin());
  }
  void put_gpu_tensors_on(Device device) noexcept {
    for (SpecView& spec : views_) {
      if (spec.device.type != DeviceType::cpu) spec.device = device;
    }
  }

 private:
  void repoint() noexcept {
    const std::int64_t* next = lengths_.data();
    for (SpecView& spec : views_) {
      spec.shape = {next, spec.shape.size()};
      next += spec.shape.size();
    }
  }

  std::vector<SpecView> views_;
  /// The shapes, one after the other.
  std::vector<std::int64_t> lengths_;
};

}  // namespace manyworld::detail
