// A cluster's smoke test: rank 0 sends a random tensor to each worker, which returns its square.
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <random>

#include "launch.hpp"

namespace mw = manyworld;
using namespace std::chrono_literals;

namespace {

mw::Tensor square(const mw::Tensor& tensor) {
  mw::Tensor result = tensor.clone();
  for (float& value : result.values<float>()) value *= value;
  return result;
}

void test_worker(const mw::World& world, int worker) {
  std::random_device random;
  const mw::Tensor question = mw::Tensor::empty({2, 2});
  for (float& value : question.values<float>()) value = std::normal_distribution<float>()(random);

  world.send(question, worker).wait().value();
  const mw::Tensor answer = mw::Tensor::empty({2, 2});
  world.recv_into(answer, worker, {.timeout = 60s}).wait().value();
  if (!std::ranges::equal(answer.values<float>(), square(question).values<float>())) {
    throw std::runtime_error("rank " + std::to_string(worker) + " returned " + to_string(answer) +
                             " for " + to_string(question));
  }
  std::cout << "rank 0: worker " << worker << " squared " << to_string(question.view({4})) << " to "
            << to_string(answer.view({4})) << '\n';
}

void smoke(const mw::WorldOptions& options) {
  for (const char* variable : {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"}) {
    const char* value = std::getenv(variable);
    std::cout << "rank " << options.rank << ": " << variable << '='
              << (value != nullptr ? value : "(not set)") << '\n';
  }
  mw::WorldManager manager;
  const mw::World world = manager.join(options);
  world.wait_ready({.timeout = 60s}).wait().value();

  if (world.rank() == 0) {
    for (int worker = 1; worker < world.size(); ++worker) test_worker(world, worker);
    std::cout << "rank 0: every worker answered correctly\n";
  } else {
    const mw::Message question = world.recv(0).wait().value();
    question.from.send(square(question.tensors.at(0))).wait().value();
  }
}

}  // namespace

int main(int argc, char** argv) {
  return basics::launch(argc, argv, "Checks that rank 0 can reach every worker.", smoke);
}
