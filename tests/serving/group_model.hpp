// A model that is split over the ranks of a world, for the tests of groups.
#pragma once

#include "manyworld/serving.hpp"

namespace manyworld::test {

inline Message holding(std::int64_t value, std::string metadata = {}) {
  return {.tensors = {Tensor::of({value})}, .metadata = std::move(metadata)};
}

inline std::int64_t value_in(const Message& message) {
  return message.tensors.at(0).values<std::int64_t>()[0];
}

/// `value` times 1 + 2 + ... + size, if all ranks give the same one.
inline std::int64_t sharded(const World& world, std::int64_t value) {
  const Tensor share = Tensor::of({value * (world.rank() + 1)});
  world.all_reduce(share).wait().value();
  return share.values<std::int64_t>()[0];
}

/// Answers with the sum of its conversation's inputs, sharded. With the tag 1 it yields the numbers
/// below its input instead. `before` runs ahead of each collective, with the output's number.
inline Generator sharded_model(const World& world, const Request& request,
                               const std::function<void(std::int64_t)>& before) {
  if (request.tag == 1) {
    return Generator([=, next = std::ssize(request.delivered)]() mutable -> std::optional<Message> {
      if (next == value_in(request)) return {};
      before(next);
      return holding(sharded(world, next++));
    });
  }
  if (!request.state->has_value()) *request.state = std::int64_t{0};
  const std::int64_t sum = std::any_cast<std::int64_t&>(*request.state) += value_in(request);
  before(0);
  return Generator::single(holding(sharded(world, sum)));
}

}  // namespace manyworld::test
