// Merges a conversation's inputs with the program's `compact`.
#include "leader/history.hpp"

#include "copies.hpp"
#include "options.hpp"

namespace manyworld::serving {

std::size_t History::bytes() const noexcept {
  std::size_t total = 0;
  for (const KeptInput& input : inputs) total += kept_bytes(input.message) + input.params.size();
  return total;
}

KeptInput compacted(const Compactor& compact, const std::vector<KeptInput>& inputs,
                    const TensorCopier& copier, std::size_t max_message_bytes) {
  std::vector<Request> steps;
  steps.reserve(inputs.size());
  for (const KeptInput& input : inputs) {
    Request& step = steps.emplace_back(input.message);
    replace_by_copies(step.tensors, {}, copier, max_message_bytes).value();
    if (!input.params.empty()) step.params = input.params;
    step.replaying = true;
  }
  Message merged = compact(std::move(steps));
  check_names(merged).value();
  replace_by_copies(merged.tensors, {}, copier, max_message_bytes).value();
  return {std::move(merged), inputs.back().params};
}

}  // namespace manyworld::serving
