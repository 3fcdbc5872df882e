// Calls each kind of handler, and turns what it returns or throws into Progress.
#include "replica/executor.hpp"

#include <exception>

namespace manyworld::serving {

Progress Progress::of(const Error& error) {
  return failure(error.code == Errc::unavailable ? Kind::unhealthy : Kind::failed, error.cause);
}

Progress Progress::of_thrown() {
  // The unwinding of pthread_exit has no exception_ptr, and must go on.
  if (!std::current_exception()) throw;
  try {
    throw;
  } catch (const Unhealthy& thrown) {
    return failure(Kind::unhealthy, thrown.what());
  } catch (...) {
    return failure(Kind::failed, describe_thrown());
  }
}

void Executor::run(const Program& program, Turn& turn, std::vector<Progress>& results) {
  free(turn);
  if (turn.advanced != 0) return results.push_back(advance(turn.advanced));
  for (Turn::Item& item : turn.items) {
    std::shared_ptr<std::any>& state = item.state != 0 ? states_[item.state] : item.request.state;
    if (!state) state = std::make_shared<std::any>();
    item.request.state = state;
  }
  if (turn.items.empty() || program.is_async()) return;
  if (const auto* const batch = std::get_if<const BatchHandler*>(&program.handler)) {
    return call_batch(**batch, turn, results);
  }
  results.push_back(call(program, turn.items.front()));
}

void Executor::free(const Turn& turn) {
  for (const Id job : turn.closed_generators) generators_.erase(job);
  for (const Id id : turn.freed_states) {
    // Emptied first, since it may hold a Request that holds it. It is null if memory ran out.
    if (const auto state = states_.extract(id); state && state.mapped()) state.mapped()->reset();
  }
}

void Executor::clear() noexcept {
  generators_.clear();
  for (const auto& [id, state] : states_) {
    if (state) state->reset();
  }
  states_.clear();
}

Progress Executor::call(const Program& program, Turn::Item& item) {
  try {
    if (const auto* const plain = std::get_if<const Handler*>(&program.handler)) {
      return {Progress::Kind::answer, (**plain)(std::move(item.request))};
    }
    Generator made = (*std::get<const GeneratorHandler*>(program.handler))(std::move(item.request));
    if (!made.next_) return {Progress::Kind::answer, std::move(made.single_)};
    generators_.emplace(item.job, std::move(made));
    return {Progress::Kind::generator};
  } catch (...) {
    return Progress::of_thrown();
  }
}

void Executor::call_batch(const BatchHandler& handler, Turn& turn, std::vector<Progress>& results) {
  const std::size_t count = turn.items.size();
  std::vector<Request> requests;
  requests.reserve(count);
  for (Turn::Item& item : turn.items) requests.push_back(std::move(item.request));
  std::vector<Result<Message>> outputs;
  try {
    outputs = handler(std::move(requests));
    if (outputs.size() != count) {
      throw std::runtime_error("the batch handler returned " + std::to_string(outputs.size()) +
                               " output(s) for " + std::to_string(count) + " request(s)");
    }
  } catch (...) {
    Progress failure = Progress::of_thrown();
    // It may have changed any of their inputs and states, so only the leader can try them again.
    if (count > 1 && failure.kind == Progress::Kind::failed) {
      failure.kind = Progress::Kind::batch_failed;
    }
    return results.assign(count, failure);
  }
  for (Result<Message>& output : outputs) {
    results.push_back(output ? Progress{Progress::Kind::answer, std::move(*output)}
                             : Progress::of(output.error()));
  }
}

Progress Executor::advance(Id job) {
  Progress progress{Progress::Kind::finished};
  try {
    if (std::optional<Message> output = generators_.at(job).next_()) {
      return {Progress::Kind::output, std::move(*output)};
    }
  } catch (...) {
    progress = Progress::of_thrown();
  }
  generators_.erase(job);
  return progress;
}

}  // namespace manyworld::serving
