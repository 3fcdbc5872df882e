// Totals: what a pool has counted since its start, for each model.
#pragma once

#include <map>
#include <string>

#include "manyworld/serving/status.hpp"

namespace manyworld::serving {

class Totals {
 public:
  static constexpr const char* unknown_model = "(unknown)";

  explicit Totals(std::size_t stages) noexcept : stages_(stages) {}

  /// From now on the model has totals of its own.
  ModelStatus& add(const std::string& model) {
    ModelStatus& totals = models_[model];
    totals.name = model;
    totals.stages.resize(stages_);
    return totals;
  }

  /// Callers choose the names in requests, so only replicas may add one.
  ModelStatus& of(const std::string& model) {
    const auto found = models_.find(model);
    return found != models_.end() ? found->second : add(model.empty() ? "" : unknown_model);
  }

  [[nodiscard]] const std::map<std::string, ModelStatus>& models() const noexcept {
    return models_;
  }

  /// How often a handler has finished, well or badly.
  [[nodiscard]] std::uint64_t hops_finished() const noexcept {
    std::uint64_t total = 0;
    for (const auto& [name, model] : models_) {
      for (const StageStatus& stage : model.stages) {
        total += stage.handlers.served + stage.handlers.failed;
      }
    }
    return total;
  }

 private:
  std::size_t stages_;
  std::map<std::string, ModelStatus> models_;
};

}  // namespace manyworld::serving
