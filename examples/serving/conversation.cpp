// A conversation that keeps a running total in its replica, and goes on when that replica is lost.
#include <any>
#include <cstdint>
#include <iostream>
#include <manyworld/serving.hpp>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

namespace mw = manyworld;
using namespace std::chrono_literals;

namespace {

mw::Message numbers_message(const std::vector<std::int64_t>& numbers) {
  return {.tensors = {mw::Tensor::of<std::int64_t>(numbers)}, .names = {"numbers"}};
}

/// The total stands for a KV cache: it depends on the inputs alone, so a replay rebuilds it.
mw::Message add_to_total(const mw::Request& step) {
  if (!step.state->has_value()) *step.state = std::int64_t{0};
  auto& total = std::any_cast<std::int64_t&>(*step.state);
  const auto numbers = step["numbers"].values<std::int64_t>();
  total = std::accumulate(numbers.begin(), numbers.end(), total);
  if (step.replaying) std::cout << "replayed " << numbers.size() << " numbers in one step\n";
  return {.tensors = {mw::Tensor::of<std::int64_t>({total})}, .names = {"total"}};
}

mw::Message join_steps(const std::vector<mw::Request>& steps) {
  std::vector<std::int64_t> all;
  for (const mw::Request& step : steps) {
    const auto numbers = step["numbers"].values<std::int64_t>();
    all.insert(all.end(), numbers.begin(), numbers.end());
  }
  return numbers_message(all);
}

/// A replica on a thread. A real one has a process of its own, with the same two calls in it.
class Adder {
 public:
  Adder(const std::string& address, const std::string& name)
      : replica_({.address = address, .name = name, .model = "adder"}), thread_([this] {
          const mw::Result<void> ended = replica_.run(mw::Handler(add_to_total));
          if (!ended) std::cerr << ended.error().message() << '\n';
        }) {}
  Adder(const Adder&) = delete;
  Adder& operator=(const Adder&) = delete;
  /// Leaves without draining, which to the pool is a loss.
  ~Adder() { replica_.close(); }

 private:
  mw::Replica replica_;
  std::jthread thread_;
};

void converse() {
  mw::Pool pool({.address = "127.0.0.1:0"});
  mw::Conversation chat = pool.conversation({.model = "adder", .compact = join_steps});
  std::int64_t number = 0;
  for (const char* name : {"first", "second"}) {
    const Adder adder(pool.address(), name);
    for (int step = 0; step < 3; ++step) {
      const mw::Message reply =
          chat.submit(numbers_message({++number}), {.timeout = 60s}).wait().value();
      std::cout << "the " << name << " replica adds " << number << ", which makes "
                << reply["total"].values<std::int64_t>()[0] << '\n';
    }
  }
}

}  // namespace

int main() {
  try {
    converse();
  } catch (const std::exception& error) {
    std::cerr << "conversation: " << error.what() << '\n';
    return 1;
  }
}
